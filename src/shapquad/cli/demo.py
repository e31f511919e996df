"""Explain a real model on real data that scikit-learn ships."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa

from shapquad.explainer import Explainer
from shapquad.plots.report import report
from shapquad.results.explanation import row_steps
from shapquad.results.value_arrays import descending

# scikit-learn's columns, in words.
_NAMES = (
    "Age",
    "Sex",
    "Body mass index",
    "Blood pressure",
    "Total cholesterol",
    "LDL cholesterol",
    "HDL cholesterol",
    "Total / HDL",
    "Log triglycerides",
    "Blood sugar",
)
_SHOWN = 5


def run_demo(output: Path) -> None:
    """Print what drives the model and one of its predictions, and write the report."""
    from sklearn.datasets import load_diabetes
    from sklearn.ensemble import GradientBoostingRegressor

    print(
        "A gradient-boosted model predicts how far diabetes will have progressed in a year, from\n"
        "ten measurements of 442 patients (Efron et al. 2004). The score runs from 25 to 346.\n"
        "Fitting and explaining it (the first run also compiles, which takes some seconds) ...",
        flush=True,
    )
    X, y = load_diabetes(return_X_y=True, scaled=False)
    explainer = Explainer(GradientBoostingRegressor(random_state=0).fit(X, y), progress=False)
    patients = pa.table(list(X.T), _NAMES)
    explanation = explainer(patients)

    print("\nWhat matters most: how far each measurement moves a prediction, on average\n")
    sizes = explanation.mean_absolute_values
    for feature in descending(sizes)[:_SHOWN]:
        bar = "#" * round(30 * sizes[feature] / sizes.max())
        print(f"  {_NAMES[feature]:<28}{sizes[feature]:7.1f}  {bar}")

    row = int(explanation.totals.argmax())
    print(f"\nWhy patient {row} has the highest prediction: each measurement's exact share\n")
    print(f"  {'Average patient':<28}{explanation.base_values[row]:7.1f}")
    names, steps, _ = row_steps(explanation[row], _SHOWN)
    for name, step in zip(names, steps, strict=True):
        print(f"  {name:<28}{step:+7.1f}")
    print(f"  {'Prediction':<28}{explanation.totals[row]:7.1f}", flush=True)

    report(explainer, patients, output, title="Diabetes progression after one year")
    print(f"\nOpen {output} in a browser for the plots.")
    print("For a model of your own: shapquad explain MODEL DATA -o values.csv")

"""probatus' feature elimination with and without `patch_shap`: `python -m benchmarks.clients`.

An argument sets the number of rows.
"""

import sys
import warnings
from contextlib import nullcontext

import pandas as pd
from lightgbm import LGBMClassifier
from probatus.feature_elimination import ShapRFECV
from sklearn.ensemble import RandomForestClassifier
from threadpoolctl import threadpool_limits

import shapquad as sq
from benchmarks import workloads as w
from benchmarks.timing import number, print_header, print_machine, print_row, seconds

N_ROWS = 2000  # few enough for shap to finish in about a minute
MODELS = {
    "LightGBM, 100 trees of 31 leaves": LGBMClassifier(n_jobs=1, verbose=-1),
    "Random forest, 50 trees of depth 8": RandomForestClassifier(50, max_depth=8, random_state=0),
}


def eliminate(model, n_rows, is_patched):
    """Seconds to go from HIE's 36 columns to 10 on one thread, and the columns of each round."""
    X = pd.DataFrame(w.hie()[0][:n_rows]).add_prefix("column")
    y = pd.Series(w.spends_most()[:n_rows] * 1)
    search = ShapRFECV(model, step=0.3, min_features_to_select=10, cv=3, n_jobs=1, random_state=0)
    # shap fails its own additivity check on the forest, so only ours is left on.
    options = {} if is_patched else {"check_additivity": False}
    with sq.patch_shap(n_jobs=1) if is_patched else nullcontext(), threadpool_limits(1):
        elapsed, report = seconds(lambda: search.fit_compute(X, y, **options), repeats=1)
    return elapsed, [set(columns) for columns in report["features_set"]]


def main(n_rows=N_ROWS):
    warnings.simplefilter("ignore")
    print_machine("shap", "probatus", "lightgbm", "scikit-learn")
    title = f"`ShapRFECV`, {n_rows:,} rows, 3 folds"
    print_header(title, "shap (s)", "Patched (s)", "Speed-up", "Same features")
    for name, model in MODELS.items():
        eliminate(model, min(n_rows, 600), True)  # compiles
        ours, our_columns = eliminate(model, n_rows, True)
        theirs, their_columns = eliminate(model, n_rows, False)
        is_same = "yes" if our_columns == their_columns else "no"
        print_row(name, number(theirs), number(ours), f"{number(theirs / ours)}x", is_same)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

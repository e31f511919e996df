"""The oldest releases of the libraries that users bring, which no installer checks for us."""

import re
import sys

# Earlier ones differ on rare rows, which the guard's sample can miss: LightGBM 3, for one, reads
# NaN as category 0. So they are refused rather than tried.
OLDEST = {
    "catboost": "1.2.8",
    "lightgbm": "4.5",
    "pandas": "2.2",
    "polars": "1.20",
    "pyarrow": "18.0",
    "sklearn": "1.6",
    "xgboost": "2.1",
}


def is_before(library: str, release: str) -> bool:
    """Whether an imported library, given by its module's name, is older than `release`."""
    return _numbers(sys.modules[library].__version__) < _numbers(release)


def require_supported(library: str) -> None:
    """Refuse an imported library if it is too old."""
    if is_before(library, OLDEST[library]):
        installed = sys.modules[library].__version__
        package = "scikit-learn" if library == "sklearn" else library
        raise ValueError(
            f"shapquad supports {package} {OLDEST[library]} or newer, but {installed} is "
            f"installed. Upgrade it."
        )


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]

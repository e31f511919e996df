"""The supported releases of optional libraries, checked here because no installer does it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shapquad.errors import UnsupportedModelError

# Earlier ones differ on rare rows, which the guard's sample can miss: LightGBM 3, for one, reads
# NaN as category 0. So they are refused rather than tried.
OLDEST = {
    "catboost": "1.2.8",
    "lightgbm": "4.5",
    "optbinning": "1.0",
    "pandas": "2.2",
    "polars": "1.20",
    "pyarrow": "18.0",
    "sklearn": "1.6",
    "xgboost": "2.1",
}
# Later ones are tried, and named as the likely cause if their models cannot be read. An entry of
# two numbers includes its patch releases.
NEWEST_TESTED = {"catboost": "1.2.10", "lightgbm": "4.7", "sklearn": "1.10", "xgboost": "3.5"}


def installed(library: str) -> str:
    """The release of an imported library, given by its module's name."""
    return str(sys.modules[library].__version__)


def precedes(release: str, other: str) -> bool:
    """Whether `release` is older than `other`."""
    return _numbers(release) < _numbers(other)


def is_before(library: str, release: str) -> bool:
    """Whether an imported library is older than `release`."""
    return precedes(installed(library), release)


def require_supported(library: str) -> None:
    """Refuse an imported library if it is too old."""
    if library in OLDEST and is_before(library, OLDEST[library]):
        raise ValueError(
            f"shapquad supports {_package(library)} {OLDEST[library]} or newer, but "
            f"{installed(library)} is installed. Upgrade it."
        )


def refuse_if_newer(library: str, release: str, fault: str) -> None:
    """If `release` is newer than the tested ones, raise an error that blames it for `fault`.

    An unknown release is the empty string.
    """
    if not release:
        return
    tested, package = _numbers(NEWEST_TESTED[library]), _package(library)
    if _numbers(release)[: len(tested)] > tested:
        message = (
            f"This model comes from {package} {release}, which is newer than "
            f"{NEWEST_TESTED[library]}, the newest release that shapquad was tested with, and "
            f"shapquad does not understand it: {fault}. Upgrade shapquad, or fit the model with "
            f"{package} {NEWEST_TESTED[library]}."
        )
        raise UnsupportedModelError(message)


@contextmanager
def newer_release_blamed(library: str) -> Iterator[None]:
    """Blame an untested release of `library` if a reader fails to find an attribute or a key.

    Readers refuse a model with a ValueError, which passes as it is.
    """
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        if not isinstance(error, ValueError):
            refuse_if_newer(library, installed(library), fault_of(error))
        raise


def fault_of(error: Exception) -> str:
    """The error that a reader met, as a clause for a message."""
    fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
    return fault.rstrip(".")


def _package(library: str) -> str:
    return "scikit-learn" if library == "sklearn" else library


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]

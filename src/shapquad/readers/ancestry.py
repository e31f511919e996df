"""Which library a model, or a container of rows, comes from. No library is imported for that."""

from functools import lru_cache

BOOSTERS = ("xgboost", "lightgbm", "catboost")


def library_of(thing: object) -> str | None:
    """The library that an object's class comes from, or derives from, if it is one we know."""
    kind: type = type(thing)
    return _library_of_class(kind)


@lru_cache(maxsize=64)
def _library_of_class(kind: type) -> str | None:
    packages = (ancestor.__module__.partition(".")[0] for ancestor in kind.__mro__)
    return next(
        (package for package in packages if package in (*BOOSTERS, "sklearn", "shap")), None
    )


def classes_from(model: object, *packages: str) -> list[str]:
    """The names of the model's class and its ancestors, for those that these packages define."""
    return [c.__name__ for c in type(model).__mro__ if c.__module__.partition(".")[0] in packages]

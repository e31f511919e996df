"""An attribute that is computed on first use, without a lock."""

import functools
from typing import Any, TypeVar, overload

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):
    """As the standard one is from Python 3.12 on. Two threads may both compute the value.

    In 3.11 all objects of a class share one lock while they compute. A process that is forked
    meanwhile inherits it locked, and hangs.
    """

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Any: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Value: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(str(self.attrname), self.func(instance))

"""The forms that a value can take. The modules above the values register how each is made.

So a value has `to_dict()` and `to_html()`, and imports neither its storage nor its views.
"""

import functools
from collections.abc import Mapping
from typing import Any


@functools.singledispatch
def as_dict(value: object) -> dict[str, Any]:
    raise NotImplementedError


@functools.singledispatch
def as_html(value: object, standalone: bool) -> str:
    raise NotImplementedError


@functools.singledispatch
def as_text(value: object) -> str:
    raise NotImplementedError


@functools.singledispatch
def as_value(stored: Mapping[str, Any]) -> Any:
    """There is no value to dispatch on yet, so call `as_value.dispatch(its_class)`."""
    raise NotImplementedError


class Presentable:
    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data. That of a result reloads with `from_dict`, without the model."""
        return as_dict(self)

    def to_html(self) -> str:
        """A stand-alone page of what a notebook shows."""
        return as_html(self, standalone=True)

    def _repr_html_(self) -> str:
        return as_html(self, standalone=False)

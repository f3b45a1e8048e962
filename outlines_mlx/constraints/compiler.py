"""Compiling output types for one vocabulary, each once."""

import json
import pickle
import threading
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from cachetools import LRUCache
from outlines.types import dsl

from ..errors import ConstraintError
from ..tokens.vocabulary import Vocabulary
from .constraint import Constraint, Language, language_of
from .output_types import OutputType, to_language
from .schema.compiling import JsonStyle

BACKENDS = ("llguidance", "outlines_core")
_CACHED_CONSTRAINTS = 64


class Compiler:
    def __init__(self, vocabulary: Vocabulary, cached: int = _CACHED_CONSTRAINTS) -> None:
        self._vocabulary = vocabulary
        # An entry holds its output type too, so that no other object can take over its `id`.
        self._cache = LRUCache[Hashable, tuple[Constraint, OutputType]](cached)
        self._lock = threading.Lock()

    def compile(
        self, output_type: OutputType, style: JsonStyle | None = None, backend: str | None = None
    ) -> Constraint:
        style = style or JsonStyle()
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
        if isinstance(output_type, Constraint):
            if style != JsonStyle() or backend:
                raise ValueError("a compiled Constraint has its options already")
            if output_type._vocabulary is self._vocabulary:
                return output_type
            return self.bind(language_of(output_type))

        output_type = _without_arrays(output_type)
        identity = _identity(output_type)
        with self._lock:
            if cached := self._cache.get((identity, style, backend)):
                return cached[0]
        try:
            constraint = self.bind(to_language(output_type, style, backend))
        except RecursionError:
            raise ConstraintError("the output type is nested too deeply") from None
        if identity is not None:
            with self._lock:
                self._cache[identity, style, backend] = constraint, output_type
        return constraint

    def compile_choices(self, choices: Any) -> Constraint:
        """An output type that lists its values, or any iterable of them."""
        if isinstance(choices, str | Mapping) or is_table(choices):
            raise ConstraintError(f"choices must be a list, not a {type(choices).__name__}")
        constraint = self.compile(list(choices) if is_collection(choices) else choices)
        if not language_of(constraint).choices:
            raise ConstraintError("this output type is no list of choices; use search to rank it")
        return constraint

    def bind(self, language: Language) -> Constraint:
        if not language.choices:
            # The first mask shows a malformed or empty language before any forward pass.
            language.grammar.start(self._vocabulary).mask()
        return Constraint(language, self._vocabulary)


def is_table(rows: object) -> bool:
    """Iterating over a data frame gives its columns, which would pass for rows."""
    return hasattr(type(rows), "columns")


def is_collection(choices: object) -> bool:
    """Enums and `Literal[...]` can be iterated too, but they are output types."""
    is_type = isinstance(choices, type | str | Mapping | set) or hasattr(choices, "__origin__")
    return isinstance(choices, Iterable) and not is_type and not hasattr(choices, "__args__")


def _without_arrays(output_type: Any) -> Any:
    """Choices that came as an array, or out of one, as a list of plain values."""
    if isinstance(output_type, list | tuple) or getattr(output_type, "ndim", None) == 1:
        return [each.item() if getattr(each, "ndim", None) == 0 else each for each in output_type]
    return output_type


def _identity(output_type: object) -> Hashable | None:
    """A cache key. Equality will not do: `1 == True`, and schemas ignore the order of keys."""
    try:
        if to_schema := getattr(type(output_type), "to_schema", None):
            return json.dumps(to_schema(output_type))
        if isinstance(output_type, dict):
            return json.dumps(output_type)
        if isinstance(output_type, dsl.Term | list | tuple | set):
            return pickle.dumps(output_type)
        if hasattr(output_type, "__args__"):  # `list[int]` is a new object each time.
            hash(output_type)
            return output_type, repr(output_type)
    except (TypeError, ValueError, AttributeError, RecursionError, pickle.PicklingError):
        return None
    return id(output_type)

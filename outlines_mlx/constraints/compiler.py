"""Compiling output types for one vocabulary, each once."""

import json
import pickle
import threading
from collections.abc import Hashable

from cachetools import LRUCache
from outlines.types import dsl

from ..errors import ConstraintError
from ..text.vocabulary import Vocabulary
from .constraint import Constraint, Language, language_of
from .output_types import OutputType, to_language
from .schema.compiling import JsonStyle

BACKENDS = ("llguidance", "outlines_core")
_CACHED_CONSTRAINTS = 64


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # An entry holds its output type too, so that no other object can take over its `id`.
        self._cache = LRUCache[Hashable, tuple[Constraint, OutputType]](_CACHED_CONSTRAINTS)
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

    def bind(self, language: Language) -> Constraint:
        if not language.choices:
            # The first mask shows a malformed or empty language before any forward pass.
            language.source.start(self._vocabulary).mask()
        return Constraint(language, self._vocabulary)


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

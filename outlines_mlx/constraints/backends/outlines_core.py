"""Masks from `outlines_core`, for users who ask for that backend or bring its processor."""

from __future__ import annotations

import json
from collections.abc import Hashable

import outlines_core
from outlines_core.json_schema import build_regex_from_schema

from ... import limits
from ...errors import ConstraintError
from ...tokens.vocabulary import BYTES, Mask, Vocabulary, count_tokens
from ..constraint import State, dead_end
from .automaton import Automaton


def automaton_from_regex(pattern: str) -> Automaton:
    """Compile a Rust regex with `outlines_core`, over single bytes so that no token is lost."""
    (end,) = BYTES.end_tokens
    alphabet = outlines_core.Vocabulary(end, {bytes([byte]): [byte] for byte in range(256)})
    try:
        # Without \z, an Index drops strings that extend a shorter match. With it, an Index cannot
        # be built if the empty string matches: hence the leading x, which is skipped below.
        index = outlines_core.Index(rf"x(?:{pattern})\z", alphabet)
    except ValueError as error:
        raise ConstraintError(f"outlines_core cannot compile the pattern: {error}") from error
    edges: dict[Hashable, dict[int, Hashable]] = {
        state: {byte: target for byte, target in row.items() if byte != end}
        for state, row in index.get_transitions().items()
    }
    limits.FSM_BYTE_STATES.check(len(edges))
    initial = index.get_next_state(index.get_initial_state(), ord("x"))
    return Automaton(edges, initial, set(index.get_final_states()))


def automaton_from_schema(schema: object, whitespace: str | None) -> Automaton:
    try:
        pattern = build_regex_from_schema(json.dumps(schema), whitespace)
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"outlines_core cannot compile the schema: {error}") from error
    return automaton_from_regex(pattern)


class StockIndex:
    """An `Index` that Outlines built over this model's tokens, followed as it is."""

    def __init__(self, index: outlines_core.Index) -> None:
        self._index = index

    def start(self, vocabulary: Vocabulary) -> _IndexState:
        if vocabulary is BYTES:
            raise ConstraintError("an outlines_core processor cannot be explored; pass its type")
        return _IndexState(self._index, vocabulary, self._index.get_initial_state())


class _IndexState(State):
    def __init__(self, index: outlines_core.Index, vocabulary: Vocabulary, state: int) -> None:
        self._index = index
        self._vocabulary = vocabulary
        self._state = state

    def mask(self) -> Mask:
        vocabulary = self._vocabulary
        listed = self._index.get_allowed_tokens(self._state) or ()
        legal = [t for t in listed if t < vocabulary.width and t not in vocabulary.control]
        mask = vocabulary.mask([*legal, *(vocabulary.end_tokens if self.accepting() else ())])
        if not count_tokens(mask):
            raise dead_end()
        return mask

    def accepting(self) -> bool:
        return self._index.is_final_state(self._state)

    def advance(self, token: int) -> bool:
        state = self._index.get_next_state(self._state, token)
        if state is not None:
            self._state = state
        return state is not None

    def fork(self) -> _IndexState:
        return _IndexState(self._index, self._vocabulary, self._state)

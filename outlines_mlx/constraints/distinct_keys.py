"""Keeping an object from having a key twice, which no grammar can do. A parser would keep one."""

from __future__ import annotations

import copy

import numpy as np

from ..tokens.vocabulary import Mask, Vocabulary, count_tokens
from .constraint import Grammar, State, Violation

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'


def without_repeats(pairs: list[tuple[object, object]]) -> dict[object, object]:
    if len(members := dict(pairs)) < len(pairs):
        raise Violation("an object has the same key twice")
    return members


class DistinctKeys:
    """`grammar`, with the tokens that would close a repeated key left out of its masks."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def start(self, vocabulary: Vocabulary) -> State:
        return _KeysState(self._grammar.start(vocabulary), vocabulary)


class _KeysState:
    """Where a key cannot but close, it may, and `without_repeats` then rejects the output."""

    def __init__(self, state: State, vocabulary: Vocabulary) -> None:
        self._state, self._vocabulary = state, vocabulary
        # For each open bracket, the keys so far; None if it is no object's.
        self._stack: tuple[frozenset[bytes] | None, ...] = (None,)
        self._string: bytes | None = None
        self._is_key = self._is_escaped = False

    def mask(self) -> Mask:
        mask, begun = self._state.mask(), self._string
        if begun is None or not self._is_key:
            return mask
        repeats = [key for key in self._stack[-1] or () if key.startswith(begun)]
        closing = [
            token
            for key in repeats
            for token in self._vocabulary.starting_with(key[len(begun) :] + b'"')
        ]
        if not closing:
            return mask
        banned = np.frombuffer(self._vocabulary.mask(closing), np.uint8)
        narrowed = (np.frombuffer(mask, np.uint8) & ~banned).tobytes()
        return narrowed if count_tokens(narrowed) else mask

    def advance(self, token: int) -> bool:
        if not self._state.advance(token):
            return False
        for byte in self._vocabulary.spellings[token]:
            self._follow(byte)
        return True

    def _follow(self, byte: int) -> None:
        *outer, keys = self._stack
        if self._string is not None:
            if byte == _QUOTE and not self._is_escaped:
                if self._is_key and keys is not None:
                    self._stack = (*outer, keys | {self._string})
                self._string, self._is_key = None, False
            elif self._is_key:
                self._string += bytes([byte])
            self._is_escaped = byte == _BACKSLASH and not self._is_escaped
        elif byte == _QUOTE:
            self._string = b""
        elif byte in b"{[(":
            self._is_key = byte == ord("{")
            self._stack += (frozenset() if self._is_key else None,)
        elif byte in b"}])" and outer:
            self._stack, self._is_key = tuple(outer), False
        elif byte == _COMMA:
            self._is_key = keys is not None

    def fork(self) -> _KeysState:
        fork = copy.copy(self)
        fork._state = self._state.fork()
        return fork

    def accepting(self) -> bool:
        return self._state.accepting()

    def forced_bytes(self) -> bytes:
        return self._state.forced_bytes()

    def forced_token(self) -> int | None:
        return self._state.forced_token()

    def shortcuts(self) -> list[bytes]:
        return self._state.shortcuts()

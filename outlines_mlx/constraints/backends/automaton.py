"""Masks from an explicit automaton over bytes."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

import numpy as np
from cachetools import cached

from ...tokens.vocabulary import Mask, Vocabulary, count_tokens
from ..constraint import dead_end

Edges = Mapping[Hashable, Mapping[int, Hashable]]

_DEAD = 0
_CACHED_STATES = 256
_LONGEST_FORCED = 256


class Automaton:
    """A deterministic automaton. States from which no final state can be reached are dropped."""

    def __init__(self, edges: Edges, initial: Hashable, finals: Set[Hashable]) -> None:
        predecessors = defaultdict(set)
        for state, row in edges.items():
            for target in set(row.values()):
                predecessors[target].add(state)
        live = list(finals)
        number = {state: index + 1 for index, state in enumerate(live)}
        for state in live:
            for previous in predecessors[state].difference(number):
                live.append(previous)
                number[previous] = len(live)
        if initial not in number:
            raise dead_end()

        self.initial = number[initial]
        self.finals = frozenset(number[state] for state in finals)
        self.table = np.full((len(live) + 1, 256), _DEAD, np.int32)  # [state, byte] -> state
        for state in live:
            row = edges.get(state, {})
            self.table[number[state], list(row)] = [number.get(t, _DEAD) for t in row.values()]
        self.mask_at = functools.lru_cache(_CACHED_STATES)(self._mask_at)

    def start(self, vocabulary: Vocabulary) -> _AutomatonState:
        return _AutomatonState(self, vocabulary, self.initial)

    def forced_bytes(self, state: int) -> bytes:
        forced = bytearray()
        while state not in self.finals and len(forced) < _LONGEST_FORCED:
            legal = np.flatnonzero(self.table[state])
            if len(legal) != 1:
                break
            forced.append(legal[0])
            state = self.table[state, legal[0]]
        return bytes(forced)

    def shortest_ending(self, state: int) -> bytes:
        """States are numbered by distance from a final one, so the lowest target is the nearest."""
        ending = bytearray()
        while state not in self.finals:
            targets = self.table[state]
            state = targets[targets != _DEAD].min()
            ending.append(min(np.flatnonzero(targets == state), key=lambda byte: byte < ord("0")))
        return bytes(ending)

    def _mask_at(self, state: int, vocabulary: Vocabulary) -> tuple[Mask, int | None]:
        """The mask at `state`, and the forced token if there is one."""
        tokens, sizes, offsets, data = _flatten(vocabulary)
        # Walk all tokens at once, a byte a round, dropping those that die or end.
        walking = np.arange(len(tokens))
        states = np.full(len(tokens), state)
        legal = [walking[:0]]
        for depth in range(vocabulary.longest):
            states = self.table[states, data[offsets[walking] + depth]]
            alive, ended = states != _DEAD, sizes[walking] == depth + 1
            legal.append(walking[alive & ended])
            walking, states = walking[alive & ~ended], states[alive & ~ended]
            if not len(walking):
                break
        found = np.concatenate(legal)

        forced = self.forced_bytes(state)
        # A token that reaches past the forced bytes involves a choice, so nothing is forced yet.
        settled = forced and sizes[found].max(initial=0) <= len(forced)
        if settled and (canonical := vocabulary.encode(forced)):
            return vocabulary.mask(canonical[:1]), canonical[0]
        ends = vocabulary.end_tokens if state in self.finals else ()
        return vocabulary.mask(np.append(tokens[found], ends)), None


class _AutomatonState:
    def __init__(self, automaton: Automaton, vocabulary: Vocabulary, state: int) -> None:
        self._automaton = automaton
        self._vocabulary = vocabulary
        self._state = state

    def mask(self) -> Mask:
        mask, _ = self._automaton.mask_at(self._state, self._vocabulary)
        if not count_tokens(mask):
            raise dead_end()
        return mask

    def forced_bytes(self) -> bytes:
        return self._automaton.forced_bytes(self._state)

    def forced_token(self) -> int | None:
        if not self.forced_bytes():
            return None
        return self._automaton.mask_at(self._state, self._vocabulary)[1]

    def shortcuts(self) -> list[bytes]:
        return [self._automaton.shortest_ending(self._state)]

    def accepting(self) -> bool:
        return self._state in self._automaton.finals

    def advance(self, token: int) -> bool:
        state = self._state
        for byte in self._vocabulary.spellings[token]:
            state = int(self._automaton.table[state, byte])
        if state == _DEAD or token in self._vocabulary.control:
            return False
        self._state = state
        return True

    def fork(self) -> _AutomatonState:
        return _AutomatonState(self._automaton, self._vocabulary, self._state)


class _Flat(NamedTuple):
    """The text tokens: `tokens[i]` is spelled `data[offsets[i] : offsets[i] + sizes[i]]`."""

    tokens: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray
    data: np.ndarray


@cached(weakref.WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def _flatten(vocabulary: Vocabulary) -> _Flat:
    tokens = vocabulary.text_tokens
    sizes = np.array([len(vocabulary.spellings[token]) for token in tokens])
    data = np.frombuffer(vocabulary.decode(tokens), np.uint8)
    return _Flat(np.array(tokens), sizes, np.cumsum(sizes) - sizes, data)

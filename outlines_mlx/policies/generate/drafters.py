"""Guessing the next token, so that one pass can verify many."""

import bisect
import dataclasses
import functools
import math
import re
from typing import NamedTuple, Protocol

from ...engine.protocol import Drafting, DraftModelCosts, ForwardRequest, HitRate, LogitsQuery
from ...tokens.vocabulary import Vocabulary, allows

# For a match of so many bytes, the chance of a hit until the output has shown its own.
# Prose repeats a word or two and goes its own way. A value that is a copy so far mostly stays one.
_CHANCES_IN_PROSE = {32: 0.85, 16: 0.6, 8: 0.3}
_CHANCE_IN_A_COPY, _CHANCE_AT_A_START = 0.85, 0.6
_VALUE_START = re.compile(rb'["\n:=>\[]')
_LONGEST_MATCH = max(_CHANCES_IN_PROSE)
# A match this long is believed even if the text continues it in several ways.
_TRUSTED_MATCH = 8
_MAX_OCCURRENCES = 256
_WINDOW = 48  # Bytes that are tokenised to find the first token of a continuation.
# A draft model's guesses are told apart by the probability that it gives them.
_CONFIDENCE_STEPS = (0.3, 0.6, 0.9)
_CHANCES_BY_CONFIDENCE = (0.3, 0.5, 0.75, 0.9)


class Prefix(NamedTuple):
    """What a guess is to follow, and the query with which the writer would sample there."""

    context: list[int]
    drafted: list[int]
    written: bytes  # The output, with what is drafted.
    query: LogitsQuery


class Guess(NamedTuple):
    token: int
    # The first is the chance of this guess. All of them learn whether it was right.
    hit_rates: tuple[HitRate, ...]

    @property
    def chance(self) -> float:
        return self.hit_rates[0].chance

    def learn(self, sampled: int) -> None:
        for hit_rate in self.hit_rates:
            hit_rate.learn(sampled == self.token)


class Drafter(Protocol):
    """A writer verifies every guess, so a drafter changes the speed and nothing else."""

    hit_rate: HitRate  # Of a guess that is still to be made.
    seconds: float  # What one costs.

    def guess(self, prefix: Prefix) -> Drafting[Guess | None]: ...


class PromptLookupDrafter:
    """Expects the output to go on copying from the prompt, or from itself.

    It matches bytes, not tokens: `"Dana` and ` Dana` have no token in common.
    """

    seconds = 0.0

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], is_free: bool) -> None:
        self._vocabulary, self._prompt_tokens = vocabulary, prompt
        self._is_free = is_free
        self._in_prose = {size: HitRate(chance) for size, chance in _CHANCES_IN_PROSE.items()}
        self._in_copies = HitRate(_CHANCE_IN_A_COPY)
        self._at_starts = HitRate(_CHANCE_AT_A_START)
        self.hit_rate = self._in_prose[_LONGEST_MATCH]
        self._distance = 0  # How far back the last guess was copied from.

    @functools.cached_property
    def _prompt(self) -> bytes:
        return self._vocabulary.decode(self._prompt_tokens)

    def guess(self, prefix: Prefix) -> Drafting[Guess | None]:
        """What follows the longest suffix of the output that has been seen to go on legally."""
        yield from ()
        text = self._prompt + prefix.written
        for size, hit_rate in self._matches(prefix.written):
            if size <= len(prefix.written) and (starts := self._starts(text, size, prefix.query)):
                if len(starts) > 1 and size < _TRUSTED_MATCH:
                    return None
                self._distance = len(text) - starts[0]
                token = self._vocabulary.encode(text[starts[0] : starts[0] + _WINDOW])[0]
                return Guess(token, (hit_rate,)) if _is_legal(token, prefix.query) else None
        return None

    def _matches(self, written: bytes) -> list[tuple[int, HitRate]]:
        """The sizes of suffix to look for, longest first. A short one must be a whole value."""
        matches = dict(self._in_prose)
        if self._is_free:
            return list(matches.items())
        value = _VALUE_START.split(written[-_LONGEST_MATCH:])[-1].lstrip()
        for size in (len(value) or 1, *matches):
            if len(value) <= size < _LONGEST_MATCH:
                # Before a value, a short match shows only the key, which other values have too.
                is_start = not value and size <= _TRUSTED_MATCH
                matches[size] = self._at_starts if is_start else self._in_copies
        return sorted(matches.items(), reverse=True)

    def _starts(self, text: bytes, size: int, query: LogitsQuery) -> list[int]:
        """Where the last `size` bytes are followed by a legal one: the latest place for each."""
        suffix, onward = text[-size:], len(text) - self._distance
        starts: dict[bytes, int] = {}
        if size >= _TRUSTED_MATCH and self._distance and text.endswith(suffix, 0, max(0, onward)):
            starts[text[onward : onward + 1]] = onward
        else:
            at = len(text) - 1
            for _ in range(_MAX_OCCURRENCES):
                if (found := text.rfind(suffix, 0, at)) < 0:
                    break
                start = found + size
                starts.setdefault(text[start : start + 1], start)
                at = start - 1
        tokens = {start: self._vocabulary.encode(byte) for byte, start in starts.items()}
        return [at for at, own in tokens.items() if own and _is_legal(own[0], query)]


def _is_legal(token: int, query: LogitsQuery) -> bool:
    mask = query.mask() if query.mask else None
    return not mask or allows(mask, token)


class ModelDrafter:
    """Asks the draft model the writer's own query.

    With the same mask and the same noise, the two agree far more often than two free draws would.
    """

    def __init__(self, model: DraftModelCosts, is_free: bool, room: int) -> None:
        rates = model.hit_rates
        self.seconds = model.seconds
        self.hit_rate = rates[is_free]
        self._by_confidence = [
            rates.setdefault((is_free, step), HitRate(chance))
            for step, chance in enumerate(_CHANCES_BY_CONFIDENCE)
        ]
        self._room = room

    def guess(self, prefix: Prefix) -> Drafting[Guess | None]:
        query = dataclasses.replace(prefix.query, top=0, groups=None)
        tokens, tentative = prefix.context + prefix.drafted, len(prefix.drafted)
        result = yield ForwardRequest(tokens, [query], self._room, tentative=tentative)
        if result is None:
            return None
        confidence = math.exp(result.constrained_logprob(result.sampled))
        own = self._by_confidence[bisect.bisect(_CONFIDENCE_STEPS, confidence)]
        return Guess(result.sampled, (own, self.hit_rate))

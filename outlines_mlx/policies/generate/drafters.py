"""Guessing the next tokens, so that one pass can verify many of them."""

from collections.abc import Callable
from typing import Protocol

from ...tokens.vocabulary import Mask, Vocabulary, allows

_MATCH_SIZES = (24, 12, 8, 6, 4, 3, 2, 1)  # bytes
# A match this long is believed even if the prompt continues it in several ways.
_TRUSTED_MATCH = 8
_MAX_OCCURRENCES = 256
_MIN_DRAFT, _MAX_DRAFT = 5, 20  # tokens


class Drafter(Protocol):
    """A writer verifies what it proposes, so a drafter changes the speed and nothing else."""

    def propose(self, written: bytearray, mask: Callable[[], Mask]) -> list[int]:
        """Tokens that may follow `written`, where `mask` gives the legal ones. Or none."""

    def learn(self, accepted: int) -> None:
        """That many tokens of the last proposal were accepted."""


class PromptLookupDrafter:
    """Expects the output to go on copying from the prompt.

    It matches bytes, not tokens: `"Dana` and ` Dana` have no token in common.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._prompt = vocabulary.decode(prompt)
        self._length = _MIN_DRAFT
        self._misses = self._pause = 0

    def propose(self, written: bytearray, mask: Callable[[], Mask]) -> list[int]:
        """What follows, in the prompt, the longest suffix of `written` that can go on legally."""
        if self._pause:
            self._pause -= 1
            return []
        legal = mask()
        for size in _MATCH_SIZES:
            if size <= len(written) and (
                starts := self._continuations(bytes(written[-size:]), legal)
            ):
                if len(starts) > 1 and size < _TRUSTED_MATCH:
                    return []
                continuation = self._prompt[starts[0] : starts[0] + 12 * self._length]
                return self._vocabulary.encode(continuation)[: self._length]
        return []

    def learn(self, accepted: int) -> None:
        """Draft further after a draft that held to its end, and pause after one that missed."""
        self._length = min(2 * self._length, _MAX_DRAFT) if accepted >= self._length else _MIN_DRAFT
        self._misses = 0 if accepted else self._misses + 1
        self._pause = 2 ** min(self._misses, 6) - 1

    def _continuations(self, suffix: bytes, mask: Mask) -> list[int]:
        """Where `suffix` is followed by a legal byte: the latest place for each such byte."""
        starts: dict[bytes, int] = {}
        at = len(self._prompt) - 1
        for _ in range(_MAX_OCCURRENCES):
            if (found := self._prompt.rfind(suffix, 0, at)) < 0:
                break
            start = found + len(suffix)
            starts.setdefault(self._prompt[start : start + 1], start)
            at = start - 1
        tokens = {start: self._vocabulary.encode(byte) for byte, start in starts.items()}
        return [start for start, token in tokens.items() if token and allows(mask, token[0])]

"""Guessing the next tokens, so that one pass can verify many of them."""

from collections.abc import Callable
from typing import Protocol

from ...tokens.vocabulary import Mask, Vocabulary, allows

_MATCH_SIZES = (24, 12, 8, 6, 4, 3, 2, 1)  # bytes
# A match this long is believed even if the prompt continues it in several ways.
_CONVINCING = 8
_MOST_OCCURRENCES = 256
_SHORTEST, _LONGEST = 5, 20  # tokens


class Drafter(Protocol):
    """A writer verifies what it proposes, so a drafter changes the speed and nothing else."""

    def propose(self, written: bytearray, mask: Callable[[], Mask]) -> list[int]:
        """Tokens that may follow `written`, where `mask` gives the legal ones. Or none."""

    def learn(self, hits: int) -> None:
        """That many tokens of the last proposal were accepted."""


class PromptLookupDrafter:
    """Expects the output to go on copying from the prompt.

    It matches bytes, not tokens: `"Dana` and ` Dana` have no token in common.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._prompt = vocabulary.decode(prompt)
        self._length = _SHORTEST
        self._misses = self._pause = 0

    def propose(self, written: bytearray, mask: Callable[[], Mask]) -> list[int]:
        """What follows, in the prompt, the longest end of `written` that has a legal sequel."""
        if self._pause:
            self._pause -= 1
            return []
        legal = mask()
        for size in _MATCH_SIZES:
            if size <= len(written) and (starts := self._sequels(bytes(written[-size:]), legal)):
                if len(starts) > 1 and size < _CONVINCING:
                    return []
                sequel = self._prompt[starts[0] : starts[0] + 12 * self._length]
                return self._vocabulary.encode(sequel)[: self._length]
        return []

    def learn(self, hits: int) -> None:
        """Draft further after a draft that held to its end, and rest after one that missed."""
        self._length = min(2 * self._length, _LONGEST) if hits >= self._length else _SHORTEST
        self._misses = 0 if hits else self._misses + 1
        self._pause = 2 ** min(self._misses, 6) - 1

    def _sequels(self, suffix: bytes, mask: Mask) -> list[int]:
        """Where `suffix` is followed by a legal byte: the latest place for each such byte."""
        starts: dict[bytes, int] = {}
        at = len(self._prompt) - 1
        for _ in range(_MOST_OCCURRENCES):
            if (found := self._prompt.rfind(suffix, 0, at)) < 0:
                break
            start = found + len(suffix)
            starts.setdefault(self._prompt[start : start + 1], start)
            at = start - 1
        tokens = {start: self._vocabulary.encode(byte) for byte, start in starts.items()}
        return [start for start, token in tokens.items() if token and allows(mask, token[0])]

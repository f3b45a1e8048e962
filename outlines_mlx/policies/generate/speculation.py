"""Speculating that the output goes on copying from the prompt, to check many tokens in one pass."""

from collections.abc import Callable, Sequence

from ...engine.protocol import Draft, Policy, Read, Reading
from ...tokens.vocabulary import Mask, Vocabulary, allows
from ..healing import Start
from ..task import Task
from .writer import Writer

_MATCH_SIZES = (24, 12, 8, 6, 4, 3, 2, 1)  # bytes
# A match this long is believed even if the prompt continues it in several ways.
_CONVINCING = 8
_MOST_OCCURRENCES = 256
_SHORTEST, _LONGEST = 5, 20  # tokens


class SpeculativeWriter(Writer):
    """Writes what `Writer` does: a draft only fetches readings before they are asked for."""

    def __init__(self, task: Task, start: Start, limit: int) -> None:
        super().__init__(task, start, limit)
        self._copier = _Copier(task.vocabulary, task.prompt.tokens)
        # Readings by position. Those past the output hold as long as it follows `_drafted`.
        self._ahead: dict[int, Reading] = {}
        self._drafted: list[int] = []
        # How many tokens of the last draft came true, until the copier has learnt from it.
        self._hits: int | None = None

    def _commit(self, token: int) -> None:
        if self._drafted[:1] == [token]:
            del self._drafted[0]
            self._hits = (self._hits or 0) + 1
        else:
            self._drafted = []
            self._ahead = {at: r for at, r in self._ahead.items() if at <= self._at(self.output)}
        super()._commit(token)

    def _commit_given(self, tokens: Sequence[int]) -> None:
        self._ahead, self._drafted = {}, []  # Those readings name other tokens.
        super()._commit_given(tokens)

    def _fetch(self, reads: list[Read]) -> Policy[list[Reading]]:
        if missing := [read for read in reads if read.at not in self._ahead]:
            move = self._move(missing)
            if reads[-1].draw and self._has_room(self.output):
                move.speculate = self._draft
            self._ahead |= dict(enumerate((yield move), missing[0].at))
        return [self._ahead.pop(read.at) for read in reads]

    def _draft(self) -> Draft | None:
        """A draft, and the reads that `write` would make if it came true."""
        if self._hits is not None:
            self._copier.learn(self._hits)
        self._hits = None
        if not (proposed := self._copier.propose(self._written, self._state.mask)):
            return None
        state, output, reads = self._state.fork(), list(self.output), []
        for token in proposed:
            if not self._has_room(output) or not state.advance(token):
                break
            output.append(token)
            copied = len(output)
            while self._has_room(output) and (forced := state.forced_token()) is not None:
                reads.append(self._forced_read(output, forced))
                state.advance(forced)
                output.append(forced)
            reads.append(self._decision(output, state.fork()))
            if len(output) > copied:
                break
        if len(output) == len(self.output):
            return None
        self._drafted, self._hits = output[len(self.output) :], 0
        return Draft(list(self._drafted), reads)


class _Copier:
    """Matches bytes, not tokens: `"Dana` and ` Dana` have no token in common."""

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

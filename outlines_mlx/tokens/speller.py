"""Giving tokens their text, and finding stop strings in it."""

import bisect
import codecs
from collections.abc import Sequence

from ..results import Token


class Speller:
    """Assembles UTF-8 across tokens. The texts of `tokens` always join to exactly `text`.

    The first `skip` bytes belong to the prompt and give no text.
    """

    def __init__(self, stop_at: Sequence[str] = (), skip: int = 0) -> None:
        self.tokens: list[Token] = []
        self._length = 0
        self._tail = ""  # The longest end of the text with which a stop string begins.
        self.stop_string: str | None = None
        self._stop_at = sorted(stop_at)
        self.skip = skip
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.tokens])

    def add(self, token: Token) -> None:
        if self.stop_string is not None:
            return
        piece = self._decoder.decode(token.bytes[self.skip :])
        self.skip = max(0, self.skip - len(token.bytes))
        self.tokens.append(placed(token, piece, self._length))
        self._length += len(piece)
        if self._stop_at:
            self._find_stop(self._tail + piece)

    def _find_stop(self, recent: str) -> None:
        ends = (recent[start:] for start in range(len(recent)))
        self._tail = next(filter(self._begins_a_stop, ends), "")

        # The stop string that is complete first wins, however the text was cut into tokens.
        hits = [
            (start + len(stop), start, stop)
            for stop in self._stop_at
            if (start := recent.find(stop)) >= 0
        ]
        if hits:
            _, start, self.stop_string = min(hits)
            self.cut(self._length - len(recent) + start)

    def cut(self, length: int) -> None:
        """Keep this many characters. Nothing can be added afterwards."""
        self.tokens = [token for token in self.tokens if token.offset < length]
        if self.tokens:
            last = self.tokens[-1]
            self.tokens[-1] = placed(last, last.text[: length - last.offset], last.offset)

    def _begins_a_stop(self, text: str) -> bool:
        after = bisect.bisect_left(self._stop_at, text)
        return after < len(self._stop_at) and self._stop_at[after].startswith(text)

    @property
    def settled(self) -> int:
        """How many tokens no later stop string can reach back into."""
        count = len(self.tokens)
        if not self._stop_at or self.stop_string is not None:
            return count
        safe = self._length - len(self._tail)
        while count:
            token = self.tokens[count - 1]
            if token.offset + max(len(token.text), 1) <= safe:
                break
            count -= 1
        return count


def placed(token: Token, text: str, offset: int) -> Token:
    """Several times as fast as `dataclasses.replace`, and called for every token."""
    scores = token.logprob, token.constrained_logprob, token.allowed_mass, token.rank
    return Token(token.id, token.bytes, text, offset, *scores, token.forced, token.alternatives)

"""Giving tokens their text, and finding stop strings in it."""

import codecs
import dataclasses
from collections.abc import Sequence

from ..results import Token


class Speller:
    """Assembles UTF-8 across tokens. The texts of `tokens` always join to exactly `text`.

    The first `skip` bytes belong to the prompt and give no text.
    """

    def __init__(self, stop_at: Sequence[str] = (), skip: int = 0) -> None:
        self.tokens: list[Token] = []
        self._length = 0
        # As much of the text's end as a stop string can reach back into.
        self._tail, self._reach = "", max(map(len, stop_at), default=0)
        self.stop_string: str | None = None
        self._stop_at = stop_at
        self._skip = skip
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.tokens])

    def add(self, token: Token) -> None:
        if self.stop_string is not None:
            return
        piece = self._decoder.decode(token.bytes[self._skip :])
        self._skip = max(0, self._skip - len(token.bytes))
        self.tokens.append(dataclasses.replace(token, text=piece, offset=self._length))
        self._length += len(piece)
        recent = self._tail + piece
        self._tail = recent[max(0, len(recent) - self._reach) :]

        # The stop string that is complete first wins, however the text was cut into tokens.
        hits = [
            (start + len(stop), start, stop)
            for stop in self._stop_at
            if (start := recent.find(stop)) >= 0
        ]
        if hits:
            _, start, self.stop_string = min(hits)
            cut = self._length - len(recent) + start
            self.tokens = [token for token in self.tokens if token.offset < cut]
            if self.tokens:
                last = self.tokens[-1]
                self.tokens[-1] = dataclasses.replace(last, text=last.text[: cut - last.offset])

    @property
    def settled(self) -> int:
        """How many tokens no later stop string can reach back into."""
        count = len(self.tokens)
        if not self._stop_at or self.stop_string is not None:
            return count
        doubtful = max(
            size
            for stop in self._stop_at
            for size in range(len(stop))
            if self._tail.endswith(stop[:size])
        )
        safe = self._length - doubtful
        while count:
            token = self.tokens[count - 1]
            if token.offset + max(len(token.text), 1) <= safe:
                break
            count -= 1
        return count

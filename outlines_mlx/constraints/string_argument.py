"""The arguments of a custom tool: one string, whose content is a text of a grammar.

The grammar is about the text itself, and the model writes that in the quotes and escapes of its
format. So the state reads the markup, and hands what is between the quotes on to the grammar.
"""

from __future__ import annotations

import copy
import functools
import weakref
from typing import NamedTuple

import numpy as np

from ..tokens.notation import DOUBLE, Delimiters, Syntax
from ..tokens.vocabulary import Mask, Vocabulary, count_tokens
from .constraint import Grammar, State, dead_end

_BACKSLASH = b"\\"


class _Tokens(NamedTuple):
    """`plain` tokens stand for their own bytes. `marked` ones may escape or end the string."""

    plain: np.ndarray
    marked: list[int]


_TOKENS = weakref.WeakKeyDictionary[Vocabulary, dict[Syntax, _Tokens]]()


class StringArgument:
    def __init__(self, content: Grammar, key: str, syntax: Syntax) -> None:
        self._content, self._syntax = content, syntax
        members = syntax.members
        self.quote: Delimiters = members.quotes[0] if members else DOUBLE
        if members:
            before, after = members.first + key + members.colon, members.last
        else:
            before, after = f'{{"{key}":' if syntax.is_compact else f'{{"{key}": ', "}"
        self.opening = (before + self.quote.opening).encode()
        self.closing = (self.quote.closing + after).encode()
        # The last token may run on into what follows the arguments.
        self.endings = [self.closing + sequel.encode() for sequel in syntax.sequels or [""]]
        escaped = f"\\\n\r\t\b\f{self.quote.closing}" if self.quote.escapes else ""
        self.escapes = {it.encode(): self.quote.escaped(it).encode() for it in escaped}
        self.unescaped = {escape[1:]: byte for byte, escape in self.escapes.items()}

    def start(self, vocabulary: Vocabulary) -> State:
        known = _TOKENS.setdefault(vocabulary, {})
        if self._syntax not in known:
            known[self._syntax] = self._sorted_out(vocabulary)
        return _State(self, vocabulary, known[self._syntax], self._content.start(vocabulary))

    def needs_escape(self, byte: bytes) -> bool:
        return self.quote.escapes and (byte in self.escapes or byte < b" ")

    def begins_ending(self, data: bytes) -> bool:
        return any(ending.startswith(data) for ending in self.endings)

    def _sorted_out(self, vocabulary: Vocabulary) -> _Tokens:
        special = {byte for byte in range(256) if self.needs_escape(bytes([byte]))}
        first, plain, marked = self.closing[:1], [], []
        for token in vocabulary.text_tokens:
            data = vocabulary.spellings[token]
            if special.isdisjoint(data):
                plain.append(token)
            tails = (data[at:] for at in range(len(data)) if data.startswith(first, at))
            may_end = first in data and any(map(self.begins_ending, tails))
            if may_end or (self.escapes and _BACKSLASH in data):
                marked.append(token)
        return _Tokens(np.frombuffer(vocabulary.mask(plain), np.uint8), marked)


class _State(State):
    """Without escapes, the start of the closing could be content too. Both readings are kept."""

    def __init__(
        self, markup: StringArgument, vocabulary: Vocabulary, tokens: _Tokens, content: State
    ) -> None:
        self._markup, self._vocabulary, self._tokens = markup, vocabulary, tokens
        self._encode = functools.cache(vocabulary.encode)
        self._unopened = markup.opening
        self._content: State | None = content
        self._is_in_escape = False
        # What has been written of the closing, from each place at which it may have begun.
        self._closed: list[bytes] = []

    def accepting(self) -> bool:
        return any(each.startswith(self._markup.closing) for each in self._closed)

    def forced_token(self) -> int | None:
        if self._unopened:
            return self._encode(self._unopened)[0]
        if not self._content or self._is_in_escape or self._closed:
            return None
        if (token := self._content.forced_token()) is None:
            return None
        singles = (bytes([byte]) for byte in self._vocabulary.spellings[token])
        return self._encode(b"".join(self._markup.escapes.get(it, it) for it in singles))[0]

    def mask(self) -> Mask:
        vocabulary, markup = self._vocabulary, self._markup
        if (forced := self.forced_token()) is not None:
            return vocabulary.mask([forced])
        legal = np.zeros_like(self._tokens.plain)
        if self._content and not self._is_in_escape:
            legal = np.frombuffer(self._content.mask(), np.uint8) & self._tokens.plain
        texts = [*markup.unescaped] if self._is_in_escape else []
        rests = [it[len(begun) :] for begun in self._closed for it in markup.endings]
        texts += [rest[:length] for rest in rests for length in range(1, len(rest) + 1)]
        doubtful = {token for text in texts for token in self._encode(text)[:1]}
        doubtful.update(self._tokens.marked if self._content else ())
        is_legal = np.unpackbits(legal, bitorder="little")
        found = [token for token in doubtful if not is_legal[token] and self._after(token)]
        found += vocabulary.end_tokens if self.accepting() else ()
        mask = (legal | np.frombuffer(vocabulary.mask(found), np.uint8)).tobytes()
        if not count_tokens(mask):
            raise dead_end()
        return mask

    def advance(self, token: int) -> bool:
        if after := self._after(token):
            vars(self).update(vars(after))
        return after is not None

    def fork(self) -> _State:
        fork = copy.copy(self)
        fork._content = self._content and self._content.fork()
        return fork

    def _after(self, token: int) -> _State | None:
        fork = self.fork()
        if not all(fork._read(bytes([byte])) for byte in self._vocabulary.spellings[token]):
            return None
        escapes = self._markup.unescaped
        is_stuck = fork._is_in_escape and not any(fork.fork()._read(it) for it in escapes)
        return None if is_stuck else fork

    def _read(self, byte: bytes) -> bool:
        if self._unopened:
            is_next, self._unopened = self._unopened.startswith(byte), self._unopened[1:]
            return is_next
        markup, content = self._markup, self._content
        closed = [each + byte for each in self._closed]
        may_close = content and not self._is_in_escape and markup.closing.startswith(byte)
        if content and may_close and content.accepting():
            closed.append(byte)
        self._closed = list(filter(markup.begins_ending, closed))
        is_over = any(each.startswith(markup.quote.closing.encode()) for each in self._closed)
        if content and (is_over or not self._read_content(content, byte)):
            self._content, self._is_in_escape = None, False
        return bool(self._content or self._closed)

    def _read_content(self, content: State, byte: bytes) -> bool:
        if self._is_in_escape:
            self._is_in_escape, byte = False, self._markup.unescaped.get(byte, b"")
        elif self._markup.needs_escape(byte):
            self._is_in_escape = byte == _BACKSLASH
            return self._is_in_escape
        tokens = self._encode(byte)
        return bool(tokens) and content.advance(tokens[0])

"""The exact bytes of every token, and the tokens of any bytes."""

from __future__ import annotations

import bisect
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

# A set of tokens: bit `id % 8` of byte `id // 8`, in as many bytes as the logit width needs.
Mask = bytes

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """One spelling per logit.

    Control tokens are spelled by name, but no text ever encodes to them. Ids that pad the output
    layer have no spelling.
    """

    def __init__(
        self,
        spellings: Sequence[bytes],
        control: Iterable[int],
        end_tokens: Iterable[int],
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.spellings = spellings
        self.width = len(spellings)
        self.end_tokens = tuple(sorted(end_tokens))
        self.control = frozenset(control).union(self.end_tokens)
        self._tokenizer = tokenizer
        self.text_tokens = [i for i, s in enumerate(spellings) if s and i not in self.control]
        # Of duplicate spellings the last wins: SentencePiece lists its byte fallbacks first.
        self._by_spelling = {spellings[token]: token for token in self.text_tokens}
        self.longest = max(map(len, self._by_spelling), default=0)

    @classmethod
    def from_tokenizer(
        cls, backend: Tokenizer, width: int, control: Iterable[int], end_tokens: Iterable[int]
    ) -> Vocabulary:
        description = json.loads(backend.to_str())
        control = {token for token in control if token < width}
        kinds = {step["type"] for step in _steps(description)}
        added = {token["id"] for token in description["added_tokens"]}
        spellings = [b""] * width
        for piece, token in backend.get_vocab(with_added_tokens=True).items():
            if token >= width:
                continue
            if token in control or (token in added and "ByteLevel" in kinds):
                spellings[token] = piece.encode()
            elif "ByteLevel" in kinds:
                spellings[token] = b"".join(_BYTE_OF.get(char) or char.encode() for char in piece)
            elif byte := _BYTE_PIECE.fullmatch(piece):
                spellings[token] = bytes.fromhex(byte[1])
            else:
                spellings[token] = piece.replace("▁", " ").encode()
        return cls(spellings, control, end_tokens, _verbatim_tokenizer(description, control))

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.spellings[token] for token in tokens])

    def encode(self, data: bytes) -> list[int]:
        """The canonical tokens of `data` in the middle of a text: no space or BOS is added.

        They spell `data` exactly, except that they stop at a byte that no token spells.
        """
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            # A part of a character has no canonical form.
            pieces = data[: error.start], data[error.start : error.end], data[error.end :]
            tokens = self.encode(pieces[0]) + self._encode_greedily(pieces[1])
            spelt = len(self.decode(tokens)) == error.end
            return tokens + self.encode(pieces[2]) if spelt else tokens
        if self._tokenizer and text:
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
            usable = all(token < self.width and token not in self.control for token in tokens)
            if usable and self.decode(tokens) == data:
                return tokens
        return self._encode_greedily(data)

    def _encode_greedily(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            for end in range(min(len(data), start + self.longest), start, -1):
                if (token := self._by_spelling.get(data[start:end])) is not None:
                    break
            else:
                break
            tokens.append(token)
            start = end
        return tokens

    def starting_with(self, prefix: bytes) -> list[int]:
        """The text tokens whose spelling starts with `prefix`."""

        def head(token: int) -> bytes:
            return self.spellings[token][: len(prefix)]

        first = bisect.bisect_left(self._sorted, prefix, key=head)
        return self._sorted[first : bisect.bisect_right(self._sorted, prefix, first, key=head)]

    def has_longer(self, prefix: bytes) -> bool:
        """Whether any text token goes on past `prefix`."""
        after = bisect.bisect_right(self._sorted, prefix, key=self.spellings.__getitem__)
        return any(self.spellings[t].startswith(prefix) for t in self._sorted[after : after + 1])

    def token_of(self, spelling: bytes) -> int:
        return self._by_spelling[spelling]

    @functools.cached_property
    def _sorted(self) -> list[int]:
        return sorted(self.text_tokens, key=self.spellings.__getitem__)

    def mask(self, tokens: Sequence[int] | np.ndarray) -> Mask:
        flags = np.zeros(self.width, bool)
        flags[np.asarray(tokens, np.intp)] = True
        return np.packbits(flags, bitorder="little").tobytes()

    @functools.cached_property
    def free_mask(self) -> Mask | None:
        """What free text may hold: every id but padding. `None` if there is no padding."""
        spelt = [token for token, spelling in enumerate(self.spellings) if spelling]
        return self.mask(spelt) if len(spelt) < self.width else None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix. Bisection compares slices, which runs at C speed."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def tokens_in(mask: Mask) -> list[int]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def count_tokens(mask: Mask) -> int:
    return int(np.bitwise_count(np.frombuffer(mask, np.uint8)).sum())


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


# Each byte is the token of that number, and 256 ends the text. Walking a constraint with this
# vocabulary explores its language without regard to any model.
BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b"<end>"], (), [256])


class MarkupVocabulary(Vocabulary):
    """`plain`, in which some control tokens are text too, so that a grammar can spell them."""

    def __init__(self, plain: Vocabulary, markup: Iterable[int]) -> None:
        markup = set(markup).difference(plain.end_tokens)
        super().__init__(plain.spellings, plain.control - markup, plain.end_tokens)
        self._plain = plain
        self._markup = {plain.spellings[token]: token for token in markup}
        longest_first = sorted(self._markup, key=len, reverse=True)
        self._names = re.compile(b"(%s)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))

    def encode(self, data: bytes) -> list[int]:
        first, *rest = self._names.split(data)
        tokens = self._plain.encode(first)
        for name, text in zip(rest[::2], rest[1::2], strict=True):
            tokens += [self._markup[name], *self._plain.encode(text)]
        return tokens


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE shows printable Latin-1 bytes as themselves and the rest from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): bytes([byte]) for byte in printable} | {
        chr(0x100 + index): bytes([byte]) for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_level_alphabet()


def _steps(description: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The normalizers, pre-tokenizers and decoders of a tokenizer, out of their sequences."""
    pending = [description[part] for part in ("normalizer", "pre_tokenizer", "decoder")]
    while pending:
        if step := pending.pop():
            yield step
            for key in ("normalizers", "pretokenizers", "decoders"):
                pending += step.get(key, [])


def _verbatim_tokenizer(description: dict[str, Any], control: set[int]) -> Tokenizer:
    """The same tokenizer, but it prepends no space and reads control tokens' names as text."""
    for step in _steps(description):
        if step["type"] == "Prepend":
            step.clear()
            step.update(type="Sequence", normalizers=[])
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    for token in description["added_tokens"]:
        token["special"] = token["id"] in control
    description.update(truncation=None, padding=None)
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.encode_special_tokens = True
    return tokenizer

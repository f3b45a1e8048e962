"""The one place where the bytes of users' files become text. No encoding is guessed."""

import codecs
import functools
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from ..errors import CommandError

NAME_THE_ENCODING = "name its encoding with --encoding, such as windows-1252 or macintosh"
_BLOCK_BYTES = 1 << 16
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)


def decode(
    blocks: Iterable[bytes], encoding: str | None, name: str, remedy: str = NAME_THE_ENCODING
) -> Iterator[str]:
    """By the byte-order mark, or else as `encoding` or UTF-8. Every line ends in a line feed."""
    codec = codecs.lookup(encoding or "utf-8")
    line_ends, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    is_first = True
    try:
        if codec.name.startswith("utf-32"):  # Its mark starts with that of UTF-16.
            pieces = codecs.iterdecode(blocks, codec.name)
        else:
            unmarked = webencodings.Encoding(codec.name, codec)
            pieces, _ = webencodings.iter_decode(blocks, unmarked, errors="strict")
        for piece in map(line_ends.decode, pieces):
            if encoding is None and is_first and "\0" in piece[:4]:
                raise UnicodeError  # UTF-16 without a mark would pass for UTF-8.
            is_first = False
            line += piece.count("\n")
            yield piece
        yield line_ends.decode("", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(error.encoding, errors="ignore")
            line += line_ends.decode(before, final=True).count("\n")
        problem = f"this is not {codec.name.upper()} text"
        raise CommandError(f"{name}, line {line}: {problem}; {remedy}") from None


def read_text(path: Path) -> str:
    """A small file, whole. If it was pasted from a page or a chat, without its code fence."""
    text = "".join(decode([path.read_bytes()], None, str(path), "save it as UTF-8"))
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


class TextFile:
    """A file that may be too large to hold."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding = path, encoding

    def lines(self) -> Iterator[str]:
        """Without byte-order marks, which joined files have several of, or DOS's final Ctrl-Z."""
        begun: list[str] = []
        with self.path.open("rb") as file:
            blocks = iter(functools.partial(file.read, _BLOCK_BYTES), b"")
            for piece in decode(blocks, self._encoding, str(self.path)):
                *ends, rest = piece.split("\n")
                for end in ends:
                    yield "".join([*begun, end, "\n"]).lstrip("\ufeff")
                    begun.clear()
                begun.append(rest)
        if last := "".join(begun).lstrip("\ufeff").removesuffix("\x1a"):
            yield last

"""The one place where the bytes of users' files become text."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from .failures import CommandError, say

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BLOCK = 1 << 16
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_UTF8_CHARACTER = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3}"
)
# Other code pages decode as Windows-1252 too, but to whole words of accented letters, or to
# punctuation in the middle of a word.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[^\x00-\x7f\xa0—–…•·]{6}|[a-z][ŽŠŸˆ‡†‰ƒ‹›¹³¥¤¦¨¯¸][a-z]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self) -> TextIO:
        """Line ends of every kind become line feeds, within cells too."""
        return self.path.open(encoding=self.encoding)

    def lines(self) -> Iterator[str]:
        """Without the marks left where files were joined, or the Ctrl-Z that ends a DOS file."""
        with self.open() as file:
            yield from (line.removeprefix("\ufeff").removesuffix("\x1a") for line in file)


def read_text(path: Path) -> str:
    """A small file, whole. If it was pasted from a page or a chat, without its code fence."""
    text = decode(path.read_bytes(), str(path))
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def decode(data: bytes, name: str) -> str:
    """`data` as text without a byte-order mark, and with every line ended by a line feed."""
    encoding = detect_encoding(io.BytesIO(data), name, "save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")


def detect_encoding(file: BinaryIO, name: str, remedy: str, stated: str | None = None) -> str:
    """An encoding in which all of `file` can be read."""
    encoding = _checked(stated) if stated else _evident_encoding(file.read(4096))
    line = _first_bad_line(file, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8-sig"
    if encoding is None and _is_western(file):
        say(f"{name} is not UTF-8; reading it as Windows-1252")
        return "cp1252"
    shown = (encoding or "utf-8").removesuffix("-sig").upper()
    raise CommandError(f"{name}, line {line}: this is not {shown} text; {remedy}")


def _checked(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise CommandError(f"there is no encoding {encoding!r}") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield block


def _first_bad_line(file: BinaryIO, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(file):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:  # UTF-16 without the mark that its decoder requires.
        return line
    return None


def _is_western(file: BinaryIO) -> bool:
    """Whether this is Windows-1252 throughout, and not damaged UTF-8 or another code page."""
    return _first_bad_line(file, "cp1252") is None and not any(
        _UTF8_CHARACTER.search(block) or _NOT_WESTERN.search(block.decode("cp1252"))
        for block in _blocks(file)
    )

"""The one place where the bytes of users' files become text."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from ..console import say
from ..errors import CommandError

_SAMPLE_BYTES = 1 << 16
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_NAME_IT = "name its encoding with --encoding"


def _encoding_of(data: bytes, name: str, remedy: str) -> str:
    # Offered more, the library takes UTF-8 such as "naïve café €5" for Windows-1252, and short
    # texts for UTF-16. Real UTF-16 has a byte-order mark or zero bytes.
    offered = ["utf_8" if data.decode(errors="ignore").encode() == data else "cp1252"]
    offered *= 5 * data.count(0) <= len(data)  # Zero bytes are valid UTF-8, but never this many.
    offered += ["utf_16", "utf_32", *["utf_16_le", "utf_16_be"] * (b"\0" in data)]
    match = charset_normalizer.from_bytes(data, cp_isolation=offered).best()
    if match is None:
        raise CommandError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text; {remedy}")
    if match.encoding != "utf_8" and not match.bom:  # A guess, so show what comes of it.
        word = re.search(r"\w{,20}[^\0-\x7f]\S{,20}|$", str(match))
        example = f", as in {word[0]!r}" if word and word[0] else ""
        say(f"{name} is not UTF-8; reading it as {match.encoding}{example}. If wrong, {remedy}")
    return match.encoding


def decode(data: bytes, name: str) -> str:
    """`data` as text without a byte-order mark, and with every line ended by a line feed."""
    encoding = _encoding_of(data, name, "save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")


def read_text(path: Path) -> str:
    """A small file, whole. If it was pasted from a page or a chat, without its code fence."""
    text = decode(path.read_bytes(), str(path))
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


class TextFile:
    """A file that may be too large to hold. Line ends of every kind become line feeds."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._encoding = encoding or _encoding_of(_sample(path), str(path), _NAME_IT)

    def pieces(self, longest: int = -1) -> Iterator[str]:
        """The lines, cut into pieces of at most `longest` characters."""
        line = 1
        try:
            with self.path.open(encoding=self._encoding) as file:
                while piece := file.readline(longest):
                    line += piece.endswith("\n")
                    yield piece
        except LookupError:
            raise CommandError(f"there is no encoding {self._encoding!r}") from None
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            problem = f"this is not {self._encoding.upper().replace('_', '-')} text"
            raise CommandError(f"{self.path}, line {line}: {problem}; {_NAME_IT}") from None

    def lines(self) -> Iterator[str]:
        """Without byte-order marks, which joined files have several of, or DOS's final Ctrl-Z."""
        return (line.lstrip("\ufeff").removesuffix("\x1a") for line in self.pieces())


def _sample(path: Path) -> bytes:
    """The first block that is more than ASCII, since only such a one tells encodings apart."""
    first = b""
    with path.open("rb") as file:
        while block := bytearray(file.read(_SAMPLE_BYTES)):
            # End between characters: on a space, punctuation or digit, at a multiple of 4 bytes.
            while block[-1] > ord("9") and (more := file.read(4)):
                block += more
            if not block.isascii():
                return bytes(block)
            first = first or bytes(block)
    return first

"""A job's input: its rows, and the prompt that each one makes."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..commands.base import Messages, Query
from ..console import say
from ..errors import CommandError, UsageError
from ..models import digest
from ..readers import open_table
from ..readers.records import (
    DEFAULT_COLUMN,
    Cells,
    as_text,
    fold,
    require_columns,
    require_value,
    text_in,
    value_in,
)

T = TypeVar("T")

# In all the cells of a row. The output keeps the start of each cell of a longer one.
ROW_CHARACTERS = 4_000_000
_KEPT_CHARACTERS = 200
_MOST_COLUMNS = 10_000
# Rows in memory at once: many batches, so that the last and half-empty one costs little.
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 4 * ROW_CHARACTERS
# {name}, or {{name}} for the braces themselves. Braces around anything else, such as an example
# of JSON, are text.
_PLACEHOLDER = re.compile(r'\{(\{[^{}"\n]+\})\}|\{(\s*[^{}"\s][^{}"\n]*)\}')
_FLAGS = ("input_format", "encoding", "sheet", "source_column", "image_column")
_URL = re.compile(r"data:|\w+://")
_SPELT_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class RowTemplate:
    """`--template`, or else the one column that `--column` names."""

    def __init__(self, text: str | None, column: str | None, has_pictures: bool) -> None:
        """Beside a picture, the words may be the same in every row."""
        self._text = "{column}" if text is None else text
        self._column = DEFAULT_COLUMN if text is None and column is None else column
        names = (found[2] for found in _PLACEHOLDER.finditer(self._text) if found[2])
        self.columns = list(dict.fromkeys(map(self._resolve, names)))
        if not (self.columns or has_pictures):
            raise UsageError("--template names no column; write one in single braces, as in {text}")
        if column is not None and fold(column) not in map(fold, self.columns):
            raise UsageError(f"--template does not use --column {column}; add {{{column}}} to it")

    def _resolve(self, name: str) -> str:
        return self._column if name == "column" and self._column is not None else name.strip()

    def fill(self, values: Cells) -> str:
        return _PLACEHOLDER.sub(
            lambda it: it[1] or text_in(values, self._resolve(it[2])), self._text
        )


class InputRow(NamedTuple):
    """A row, with what to ask the model or the reason why there is nothing to ask."""

    number: int
    values: Cells
    size: int
    query: Query | CommandError


class InputFile:
    """Reads the file through once, so that a fault anywhere in it shows before any work is done."""

    def __init__(
        self,
        path: Path,
        args: argparse.Namespace,
        make_query: Callable[[Query], Query],
        labels: Sequence[str] = (),
    ) -> None:
        self.path = path
        self._make_query = make_query
        self._prompt_column, self._source_column, self._image_column = others = [
            getattr(args, f"{name}_column", None) for name in ("prompt", "source", "image")
        ]
        template = args.template
        if self._image_column and args.command in ("decide", "fit") and args.column is None:
            template = template or ""  # The picture is the input.
        self._template = RowTemplate(template, args.column, bool(self._image_column))
        self._text_column = self._template.columns[0] if template is None else None
        self._needed = [*self._template.columns, *filter(None, others)]
        self._wanted = [*self._needed, *labels]
        self._table = open_table(
            self.path,
            self._wanted,
            kind=args.input_format,
            encoding=args.encoding,
            sheet=args.sheet,
        )
        self._stamp = self._current_stamp()
        self._pictures: dict[str, str | None] = {}  # Their digests, by the path as it was typed.
        self.settings = {name: getattr(args, name, None) for name in _FLAGS}
        self.settings |= {"column": self._template.columns, "input": digest(self.path)}
        self.settings |= {"pictures": self._pictures, "chats": False}
        self.total, self.columns = self._survey()

    def _survey(self) -> tuple[int, list[str]]:
        total, problem, spells_chats = 0, None, False
        columns: dict[str, None] = {}
        for record in self._table():
            total, problem = total + 1, problem or record.problem
            columns.update(dict.fromkeys(record.values))
            if len(columns) > _MOST_COLUMNS:
                raise CommandError(f"{self.path} has more than {_MOST_COLUMNS:,} column names")
            for name in self.pictures_in(record.values):
                if name not in self._pictures:
                    self._pictures[name] = file_digest(self.path_of(name))
            for name in filter(None, [self._text_column, self._prompt_column]):
                if _is_chat(value := value_in(record.values, name)):
                    self.settings["chats"] = True
                spells_chats |= isinstance(value, str) and bool(_SPELT_CHAT.match(value))
        if not columns:
            raise CommandError(
                f"{self.path}, {problem}" if problem else f"{self.path} holds no rows"
            )
        spellings = {fold(name): name for name in columns}  # Rows of JSON may differ in them.
        require_columns(list(spellings.values()), self._wanted, str(self.path))
        if spells_chats:
            say(f"{self.path}: text that spells messages stays text; a chat is a list in JSON")
        return total, list(columns)

    def __iter__(self) -> Iterator[InputRow]:
        for number, (values, problem) in enumerate(self._table()):
            size = sum(len(as_text(value)) for value in values.values())
            if size > ROW_CHARACTERS:
                problem = f"the row has {size:,} characters, past the limit of {ROW_CHARACTERS:,}"
                values = {name: _shortened(value) for name, value in values.items()}
                size = _KEPT_CHARACTERS * len(values)
            try:
                query = CommandError(problem) if problem else self._query(values)
            except CommandError as error:
                query = error
            yield InputRow(number, values, size, query)

    def _query(self, values: Cells) -> Query:
        for name in self._wanted:
            if name in self._needed and value_in(values, name, default=...) is ...:
                raise CommandError(f"the row has no column {name!r}")
            require_value(values, name)
        if self._text_column:
            text = _prompt_in(values, self._text_column)
        elif self._image_column or any(text_in(values, n).strip() for n in self._template.columns):
            text = self._template.fill(values)
        else:
            names = " or ".join(map(repr, self._template.columns))
            raise CommandError(f"the row has nothing in {names}")
        prompt = self._prompt_column and _prompt_in(values, self._prompt_column)
        source = self._source_column and text_in(values, self._source_column)
        images = self._images_in(values, self._image_column) if self._image_column else []
        return self._make_query(Query(text, prompt, source, images))

    def _images_in(self, values: Cells, column: str) -> list[Path | str]:
        """Paths, from the input's own folder, or data URLs. A cell may hold a list of them."""
        named = value if isinstance(value := value_in(values, column), list) else [value]
        if not named or not all(isinstance(each, str) and each.strip() for each in named):
            raise CommandError(f"the row has no path of a picture in {column!r}")
        return [each if _URL.match(each) else self.path_of(each) for each in named]

    def path_of(self, name: str) -> Path:
        return self.path.parent / os.path.expanduser(name.strip())

    def pictures_in(self, values: Cells) -> list[str]:
        """The files that a row names, as it spells them."""
        value = self._image_column and value_in(values, self._image_column)
        named = value if isinstance(value, list) else [value]
        return [each for each in named if isinstance(each, str) and not _URL.match(each)]

    def resume(self, earlier: Cells) -> None:
        """A table's rows are its own, whatever an earlier run had."""

    def replaced_pictures(self, earlier: Cells) -> set[str]:
        """Those whose content is not what an earlier run recorded."""
        then = earlier["pictures"]
        return {name for name, now in self._pictures.items() if then.get(name, now) != now}

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CommandError(f"{self.path} changed while the job was running")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str | None:
    """None if it cannot be read, which fails its row later."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return digest(path)[:16]
    return None


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(it, dict) and "role" in it for it in value)


def _prompt_in(values: Cells, column: str) -> str | Messages:
    value = value_in(values, column)
    if _is_chat(value):
        if not all(isinstance(each, dict) for each in value):
            raise CommandError(f"the chat in {column!r} has an item that is not a message")
        # Parquet gives every message the keys of all the others, as nulls.
        return [{key: it for key, it in each.items() if it is not None} for each in value]
    if value == [] or not as_text(value).strip():
        raise CommandError(f"the row has nothing in {column!r}")
    return as_text(value)


def _shortened(value: object) -> object:
    text = as_text(value)
    return value if len(text) <= _KEPT_CHARACTERS else text[:_KEPT_CHARACTERS] + "…"


def chunks(rows: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """`rows` in lists that are bounded both in number and in characters."""
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += size(row)
        if len(chunk) == _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk

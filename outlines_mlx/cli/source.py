"""A job's input: its rows, and the prompt that each one makes."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .failures import CommandError, UsageError
from .small_files import digest
from .tables import open_table
from .tables.rows import DEFAULT_COLUMN, Row, fold, require_columns, text_in
from .tasks import Item

# {name}, or {{name}} for the braces themselves. Braces around anything else, such as an example
# of JSON, are text.
_PLACEHOLDER = re.compile(r'\{(\{[^{}"\n]+\})\}|\{(\s*[^{}"\s][^{}"\n]*)\}')
_MOST_COLUMNS = 10_000


class Template:
    """`--template`, or else the one column that `--column` names."""

    def __init__(self, text: str | None, column: str | None) -> None:
        self._text = "{column}" if text is None else text
        self._column = DEFAULT_COLUMN if text is None and column is None else column
        names = (found[2] for found in _PLACEHOLDER.finditer(self._text) if found[2])
        self.columns = list(dict.fromkeys(map(self._resolve, names)))
        if not self.columns:
            raise UsageError("--template names no column; write one in single braces, as in {text}")
        if column is not None and fold(column) not in map(fold, self.columns):
            raise UsageError(f"--template does not use --column {column}; add {{{column}}} to it")

    def _resolve(self, name: str) -> str:
        return self._column if name == "column" and self._column is not None else name.strip()

    def fill(self, values: Mapping[str, str]) -> str:
        return _PLACEHOLDER.sub(lambda it: it[1] or values[self._resolve(it[2])], self._text)


class Entry(NamedTuple):
    """A row, with what to ask the model or the reason why there is nothing to ask."""

    number: int
    values: dict[str, Any]
    item: Item | CommandError


class Source:
    """Reads the file through once, so that a fault anywhere in it shows before any work is done."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.path: Path = args.input
        self._template = Template(args.template, args.column)
        self._prompt_column: str | None = getattr(args, "prompt_column", None)
        self._needed = [*self._template.columns, *filter(None, [self._prompt_column])]
        wanted = [*self._needed, *filter(None, [getattr(args, "label_column", None)])]
        self._table = open_table(
            self.path, wanted, kind=args.input_format, encoding=args.encoding, sheet=args.sheet
        )
        self._stamp = self._current_stamp()
        self.total, self.columns = self._survey()
        spellings = {fold(name): name for name in self.columns}  # Rows of JSON may differ in them.
        require_columns(list(spellings.values()), wanted, str(self.path))
        how = ("column", "template", "input_format", "encoding", "sheet")
        self.settings = {name: getattr(args, name) for name in how}
        self.settings |= {"input": digest(self.path), "column": self._template.columns}

    def _survey(self) -> tuple[int, list[str]]:
        total, problem = 0, None
        columns: dict[str, None] = {}
        for row in self._table():
            total, problem = total + 1, problem or row.problem
            columns.update(dict.fromkeys(row.values))
            if len(columns) > _MOST_COLUMNS:
                raise CommandError(f"{self.path} has more than {_MOST_COLUMNS:,} column names")
        if not columns:
            raise CommandError(
                f"{self.path}, {problem}" if problem else f"{self.path} holds no rows"
            )
        return total, list(columns)

    def __iter__(self) -> Iterator[Entry]:
        for number, row in enumerate(self._table()):
            yield Entry(number, row.values, self._item(row))

    def _item(self, row: Row) -> Item | CommandError:
        if row.problem:
            return CommandError(row.problem)
        texts = {}
        for name in self._needed:
            if (text := text_in(row.values, name)) is None:
                return CommandError(f"the row has no column {name!r}")
            texts[name] = text
        for group in (self._template.columns, [self._prompt_column] if self._prompt_column else []):
            if group and not any(texts[name].strip() for name in group):
                return CommandError(f"the row has nothing in {' or '.join(map(repr, group))}")
        return Item(self._template.fill(texts), self._prompt_column and texts[self._prompt_column])

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CommandError(f"{self.path} changed while the job was running")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

"""The input of `extract`, where rows are files. Each row records the digest of its file."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...origins import Settings
from ..commands.base import Query
from ..errors import CommandError, UsageError, flag
from ..readers import is_table
from ..readers.records import distinct
from . import job_file
from .input import InputFile, InputRow, file_digest

_DIGEST = "sha256"
_FOR_TABLES = ("column", "template", "file_column", "input_format", "sheet")


def open_input(
    args: argparse.Namespace, make_query: Callable[[Query], Query], labels: Sequence[str] = ()
) -> "InputFile | InputFolder":
    if args.command == "extract" and (
        args.files or args.input.is_dir() or not (args.input_format or is_table(args.input))
    ):
        return InputFolder(args)
    return open_rows(args.input, args, make_query, labels)


def open_rows(
    path: Path,
    args: argparse.Namespace,
    make_query: Callable[[Query], Query],
    labels: Sequence[str],
) -> InputFile:
    kind = TableOfFiles if getattr(args, "file_column", None) else InputFile
    return kind(path, args, make_query, labels)


class InputFolder:
    """A folder, or the files that were named. Those of an earlier run keep their rows."""

    def __init__(self, args: argparse.Namespace) -> None:
        if idle := [name for name in _FOR_TABLES if getattr(args, name) is not None]:
            raise UsageError(f"{flag(idle[0])} is for a table, and the input is none")
        if args.input and args.input.is_dir():
            self._folder, names = args.input, _names_in(args.input, args)
        else:
            self._folder, names = Path(), list(map(str, args.files or [args.input]))
            for name in names:
                os.stat(name)  # A misspelt name would stay in the job for good.
        self._now = {name: file_digest(self._folder / name) for name in names}
        # Where the files lie, so that those of another folder cannot take their rows.
        place = os.path.relpath(self._folder, args.output.parent) if args.output else None
        self.settings: Settings = {"input": place, "encoding": args.encoding, "column": ["file"]}
        self.columns = ["file", _DIGEST]
        self._take(self._now)

    def resume(self, earlier: Settings) -> None:
        self._take({**earlier.get("files", {}), **self._now})
        if not self.total:
            raise CommandError(f"{self._folder} holds no files")

    def _take(self, files: dict[str, str | None]) -> None:
        self.settings["files"], self.total = files, len(files)

    def __iter__(self) -> Iterator[InputRow]:
        for number, (name, digest) in enumerate(self.settings["files"].items()):
            query = Query("", file=self._folder / name)
            yield InputRow(number, {"file": name, _DIGEST: digest}, len(name), query)

    def replaced_pictures(self, earlier: Settings) -> set[str]:
        return set()

    def check_unchanged(self) -> None:
        """A file that changes now has another digest than its row, and is read again next time."""


class TableOfFiles(InputFile):
    """`--file-column` holds paths, from the table's own folder."""

    def __init__(
        self,
        path: Path,
        args: argparse.Namespace,
        make_query: Callable[[Query], Query],
        labels: Sequence[str],
    ) -> None:
        named = argparse.Namespace(**vars(args) | {"column": args.file_column})
        super().__init__(path, named, make_query, labels)
        self._digest_column = distinct([_DIGEST], self.columns)[0]
        self.columns.append(self._digest_column)
        self.settings |= {"files": {}, "file_column": args.file_column}
        self._digest_of = functools.cache(file_digest)

    def __iter__(self) -> Iterator[InputRow]:
        for row in super().__iter__():
            if isinstance(row.query, Query):
                file = self.path_of(str(row.query.text))
                values = {**row.values, self._digest_column: self._digest_of(file)}
                row = row._replace(values=values, query=Query("", file=file))
            yield row


def _names_in(folder: Path, args: argparse.Namespace) -> list[str]:
    """At any depth, without hidden files and those of the job itself."""

    def refuse(error: OSError) -> None:
        raise error

    own = [value for value in vars(args).values() if isinstance(value, Path)]
    own += [job_file.path_of(args.output)] if args.output else []
    spared, names = {path.resolve() for path in own}, list[str]()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        spared.add(Path(parent).resolve())  # A link may lead back to it.
        folders[:] = sorted(it for it in folders if _is_wanted(Path(parent, it), spared))
        paths = (Path(parent, name) for name in sorted(files))
        names += (str(it.relative_to(folder)) for it in paths if _is_wanted(it, spared))
    return names


def _is_wanted(path: Path, spared: set[Path]) -> bool:
    return not path.name.startswith(".") and path.resolve() not in spared

"""`--choices-file`: a JSON list, a one-column CSV file, or one choice a line."""

import csv
import io
import itertools
from pathlib import Path

from .decoding import read_text
from .failures import CommandError, say
from .small_files import parse_json, repeated

_HEADERS = {"label", "labels", "choice", "choices", "category", "categories", "class", "classes"}


def read_choices(path: Path) -> list[str]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or "".join(text.split()).startswith('["'):
        choices = parse_json(text, path, parse_int=str, parse_float=str)
        if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
            raise CommandError(f'{path}: expected a list of choices, like ["yes", "no"]')
    else:
        is_table = suffix in (".csv", ".tsv")
        choices = _listed(_column(text, path) if is_table else text.split("\n"), path)
        if is_table and choices and choices[0].lower() in _HEADERS:
            say(f"{path}: taking {choices.pop(0)!r} for a header, not a choice")
    if not choices:
        raise CommandError(f"{path} holds no choices")
    if (twice := repeated(choices)) is not None:
        raise CommandError(f"{path}: the choice {twice!r} is listed twice")
    return choices


def _column(text: str, path: Path) -> list[str]:
    first = text.lstrip().partition("\n")[0]
    separator = next((each for each in "\t;" if each in first.rpartition('"')[2]), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator)
    column = []
    for cells in reader:
        if len(filled := [cell for cell in cells if cell.strip()]) > 1:
            raise CommandError(
                f"{path}, line {reader.line_num}: a choices file has one column, not "
                f"{len(filled)}; if {separator!r} is part of the choice, put it in quotes"
            )
        column.append("".join(filled))
    return column


def _listed(lines: list[str], path: Path) -> list[str]:
    # A mark in the middle is left where files were joined; Ctrl-Z ends a DOS file.
    lines = [line.strip("\ufeff\x1a").strip() for line in lines]
    lines = list(itertools.dropwhile(lambda it: it in ("", "sep=") or it[:2] == "# ", lines))
    groups = [list(group) for is_text, group in itertools.groupby(lines, bool) if is_text]
    if len(groups) == 2 and len(groups[0]) == 1 and len(groups[1]) > 2:
        raise CommandError(
            f"{path}: {groups[0][0]!r} stands apart like a title; "
            "remove it, or if it is a choice, the blank line below it"
        )
    return [line for group in groups for line in group]

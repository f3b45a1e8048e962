"""Files that are read or written whole: choices, schemas, priors and a job's record."""

import csv
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .decoding import read_text
from .failures import CommandError


def read_json(path: Path, **hooks: Any) -> Any:
    return _parse(read_text(path), path, **hooks)


def _parse(text: str, path: Path, **hooks: Any) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if (key := _repeated([key for key, _ in pairs])) is not None:
            raise CommandError(f"{path}: the key {key!r} appears twice in one object")
        return dict(pairs)

    if not text.strip():
        raise CommandError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=without_repeats, **hooks)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise CommandError(f"{where}: {json_problem(error)}") from None


def json_problem(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = repr(found) if found else "the end"
    return f"not valid JSON: {error.msg.removesuffix(' at').lower()} at {place}"


def write_json(path: Path, value: Any) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or the new."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(value, ensure_ascii=False, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read_schema(path: Path) -> dict[str, Any]:
    schema = read_json(path)
    if not isinstance(schema, dict):
        raise CommandError(f"{path}: a JSON Schema is an object, not {json.dumps(schema):.40}")
    return schema


def read_choices(path: Path) -> list[str]:
    """A JSON list, a one-column CSV file without a header, or one choice a line."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or "".join(text.split()).startswith('["'):
        choices = _parse(text, path, parse_int=str, parse_float=str)
        if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
            raise CommandError(f'{path}: expected a list of choices, like ["yes", "no"]')
    else:
        lines = text.split("\n")
        if suffix in (".csv", ".tsv"):
            lines = [_only_cell(line, f"{path}, line {n}") for n, line in enumerate(lines, 1)]
        # A mark in the middle is left where files were joined; Ctrl-Z ends a DOS file.
        choices = [choice for line in lines if (choice := line.strip("\ufeff\x1a").strip())]
    if not choices:
        raise CommandError(f"{path} holds no choices")
    if (twice := _repeated(choices)) is not None:
        raise CommandError(f"{path}: the choice {twice!r} is listed twice")
    return choices


def _only_cell(line: str, where: str) -> str:
    delimiter = next((each for each in "\t;," if each in line.rpartition('"')[2]), ",")
    cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
    if len(cells) > 1:
        raise CommandError(f"{where}: a choices file has one column, but here are {len(cells)}")
    return "".join(cells)


def _repeated(texts: list[str]) -> str | None:
    return next((text for text, count in Counter(texts).items() if count > 1), None)

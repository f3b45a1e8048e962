"""Files that are read whole: choices, schemas, priors and a job's own file."""

import csv
import io
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..console import say
from ..errors import CommandError
from .text import read_text

PRIOR_VERSION = 2
_HEADERS = {"label", "labels", "choice", "choices", "category", "categories", "class", "classes"}


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, **hooks: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats, **hooks)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise CommandError(f"{where}: {json_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path}: {json_problem(error)}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)!r} appears twice")
    return values


def json_problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]  # What follows is advice to programmers.
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = repr(found) if found else "the end"
    return f"not valid JSON: {error.msg.removesuffix(' at').lower()} at {place}"


def repeated(texts: Iterable[str]) -> str | None:
    return next((text for text, count in Counter(texts).items() if count > 1), None)


def read_schema(path: Path) -> dict[str, Any]:
    schema = read_json(path)
    if not isinstance(schema, dict):
        raise CommandError(f"{path}: a JSON Schema is an object, not {json.dumps(schema):.40}")
    return schema


def read_prior(path: Path, choices: Sequence[str]) -> tuple[dict[str, float], dict[str, object]]:
    """Each choice's score, and what the scores were made with, if the file says so.

    It is the file that a job saves, or the plain mapping that `Model.estimate_prior` returns.
    """
    if not path.exists():
        raise CommandError(f"--prior takes batch or a saved prior, and there is no file {path}")
    stored = read_json(path)
    scores, made_with = stored, {}
    if isinstance(stored, dict) and isinstance(stored.get("scores"), dict):
        if (version := stored.get("version")) not in (1, PRIOR_VERSION):
            raise CommandError(f"{path} has version {version!r}, not 1 or {PRIOR_VERSION}")
        scores, made_with = stored["scores"], stored.get("made_with", {})
    if not isinstance(scores, dict) or not isinstance(made_with, dict):
        raise CommandError(f'{path}: a prior maps choices to scores, like {{"yes": -1.5}}')
    for choice in choices:
        if choice not in scores:
            raise CommandError(f"{path} has no score for the choice {choice!r}")
        if type(score := scores[choice]) not in (int, float) or not math.isfinite(score):
            raise CommandError(f"{path}: the score of {choice!r} is {score!r}, not a number")
    return {choice: scores[choice] for choice in choices}, made_with


def read_choices(path: Path) -> list[str]:
    """A JSON list, a one-column CSV file, or one choice a line."""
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
    # A byte-order mark is left where files were joined; Ctrl-Z ends a DOS file.
    lines = [line.strip("\ufeff\x1a").strip() for line in lines]
    lines = list(itertools.dropwhile(lambda it: it in ("", "sep=") or it[:2] == "# ", lines))
    groups = [list(group) for is_text, group in itertools.groupby(lines, bool) if is_text]
    if len(groups) == 2 and len(groups[0]) == 1 and len(groups[1]) > 2:
        raise CommandError(
            f"{path}: {groups[0][0]!r} stands apart like a title; "
            "remove it, or if it is a choice, the blank line below it"
        )
    return [line for group in groups for line in group]

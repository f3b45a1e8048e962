"""A batch to label as a CSV file, and its answers as a spreadsheet has saved them."""

from __future__ import annotations

import argparse
import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...calibration.items import key_of
from ...files import write_text
from ...questions import Question
from .. import label_flags
from ..console import say
from ..errors import CommandError
from ..jobs.answer_columns import as_typed, inert
from ..readers import open_table
from ..readers.records import Cells, distinct, text_in
from . import labels

if TYPE_CHECKING:
    from ...fitting import Labelling

_SKIP = "?"
# What a cell of Excel holds. It would break the rest into rows of their own.
_CELL_CHARACTERS = 32_000
_LETTERS_COMPARED = 100


def export(labelling: Labelling, path: Path, args: argparse.Namespace) -> None:
    if path.is_file() and path.stat().st_size and not args.overwrite:
        _check_replaceable(labelling, path, args.import_encoding)
    if not (rows := labelling.next(args.batch_size or label_flags.BATCH_SIZE)):
        say("no row is left to label")
        return
    questions, text = labelling._task.questions, io.StringIO()
    guide = " ".join(_guide(name, question) for name, question in questions.items())
    lines = [[*_columns(questions), f"({guide} {_SKIP} skips a row.)"[:_CELL_CHARACTERS]]]
    for row in rows:
        lines.append([str(row), _cell(labelling._pool.texts[row]), *[""] * (len(questions) + 1)])
    csv.writer(text).writerows([inert(cell) for cell in line] for line in lines)
    write_text(path, codecs.BOM_UTF8.decode() + text.getvalue())  # By which Excel knows UTF-8.
    say(f"wrote {len(rows):,} rows to {path}; fill them in, and run this with --import {path}")


def take(labelling: Labelling, path: Path, encoding: str | None) -> None:
    """All the good rows are kept before a bad one is refused."""
    answers, problems = _read(labelling, path, encoding)
    new = _new(labelling, answers)
    if labelled := {row: truths for row, truths in new.items() if truths}:
        labelling.add(labelled)
    for row in sorted(new.keys() - labelled.keys()):
        labelling.skip(row)
    say(f"took {len(new):,} new answers from {path}")
    if problems:
        more = f" (and {len(problems) - 1:,} more rows)" if problems[1:] else ""
        raise CommandError(f"{path}, {problems[0]}{more}; mend it, and import the file again")


def _columns(questions: Mapping[str, Question]) -> list[str]:
    """Those of the row's number, of its text, and of each question."""
    return [*distinct(["row", "text"], taken=map(str.lower, questions)), *questions]


def _guide(name: str, question: Question) -> str:
    options = ", ".join(map(key_of, question.options))
    if question.kind == "predicate":
        return f"{name}: {question.text} Write yes or no."
    if question.kind == "tags":
        return f"{name}: {question.text} Write any of {options}, or [] for none."
    return f"{name}: {question.text} Write one of {options}."


def _cell(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else text[:_CELL_CHARACTERS] + " [cut short]"


def _new(labelling: Labelling, answers: Mapping[int, Any]) -> dict[int, Any]:
    given = labelling._ledger.given
    return {row: it for row, it in answers.items() if row not in given or given[row] != it}


def _check_replaceable(labelling: Labelling, path: Path, encoding: str | None) -> None:
    try:
        answers, problems = _read(labelling, path, encoding)
    except CommandError:
        raise CommandError(
            f"{path} exists and is no batch of these rows; to replace it, pass --overwrite"
        ) from None
    if problems or _new(labelling, answers):
        raise CommandError(f"{path} has answers that would be lost; add --import {path}")


def _read(
    labelling: Labelling, path: Path, encoding: str | None
) -> tuple[dict[int, Any], list[str]]:
    """The truths by row, which are None if it is to be skipped, and what is wrong with the rest."""
    columns, answers, problems = _columns(labelling._task.questions), dict[int, Any](), []
    try:
        is_text = path.suffix.lower() != ".xlsx"
        records = list(open_table(path, columns, encoding=encoding if is_text else None)())
    except CommandError as error:
        raise CommandError(str(error).replace("--encoding", "--import-encoding")) from None
    for cells, problem in records:
        number = text_in(cells, columns[0]).strip()
        try:
            if problem:
                raise ValueError(problem)
            if any(text_in(cells, name).strip() for name in columns[2:]):
                row = _row(labelling, number, text_in(cells, columns[1]))
                truths = _truths(labelling._task.questions, cells)
                if answers.setdefault(row, truths) != truths:
                    raise ValueError("it is there twice, with other answers")
        except (ValueError, TypeError, CommandError) as error:
            problems.append(f"row {number or 'without a number'}: {error}")
    return answers, problems


def _row(labelling: Labelling, number: str, text: str) -> int:
    """The text shows that the answer is about this row, and that no column was sorted alone."""
    found = re.fullmatch(r"(\d+)([.,]00?)?", number)
    if not found or (row := int(found[1])) not in labelling._pool.texts:
        raise ValueError("no row of this labelling has that number")
    if text.strip() and _letters(text) != _letters(_cell(labelling._pool.texts[row])):
        raise ValueError(
            "its text is not that of this row; if a spreadsheet has only reformatted it, clear it"
        )
    return row


def _letters(text: str) -> str:
    """What survives a spreadsheet, which respells numbers, line ends and foreign characters."""
    text = unicodedata.normalize("NFC", text)
    letters = re.sub("[^a-z]", "", text.lower()) or re.sub(r"[\W\d_]", "", text)
    return letters[:_LETTERS_COMPARED]


def _truths(questions: Mapping[str, Question], cells: Cells) -> dict[str, Any] | None:
    typed, truths = {name: as_typed(text_in(cells, name)).strip() for name in questions}, {}
    for name, question in questions.items():
        if typed[name] == _SKIP and _SKIP not in question.options:
            return None
    for name, question in questions.items():
        if not typed[name]:
            none = " (write [] if no tag applies)" if question.kind == "tags" else ""
            raise ValueError(f"it has no answer for {name!r}{none}")
        truths[name] = labels.truth_in(typed, name, question.kind, question.options)
    return truths

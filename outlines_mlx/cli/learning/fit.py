"""`fit`: learn a decider from a labelled file."""

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...calibration.extra import library
from ...calibration.guarantees import Promise
from ...calibration.recall import recalls_of
from .. import made_with, models
from ..commands.decide import DecideCommand
from ..console import progress, say
from ..errors import CommandError, Status
from ..jobs.input import InputFile
from . import labels, reporting

if TYPE_CHECKING:
    from ...fitting import Decider


def run(args: argparse.Namespace) -> Status:
    library("sklearn.linear_model")  # A missing extra should not wait for the weights.
    reporting.check_replaceable(args.output, "decider", args.overwrite)
    command = DecideCommand(args)
    names = list(command.questions)
    columns = labels.label_columns(args.label_column or names, names)
    labels.require_all(columns, names)
    min_recall = labels.min_recall(args.min_recall, names)
    with reporting.telling():
        recalls_of(min_recall, {name: it.options for name, it in command.questions.items()})
    rows = _read(args.input, args, command, columns)
    to_certify = args.certify and _read(args.certify, args, command, columns)
    command.prepare(models.load(args))

    from ... import fitting

    promise = Promise.of(args.max_error, args.confidence)
    with reporting.telling():
        decider = fitting.fit(
            command.task, rows, to_certify, promise, progress, min_recall, args.encoder
        )
    save(decider, args)
    reporting.show(decider.report, args, notes=decider.notes, output=str(args.output))
    say(f"saved {decider!r}; use it with decide --decider {args.output}")
    return Status.OK


def save(decider: "Decider", args: argparse.Namespace) -> None:
    known = {**decider._calibration._made_with, **made_with.flags({"template": args.template})}
    decider._calibration = dataclasses.replace(decider._calibration, _made_with=known)
    decider.save(args.output)


def _read(
    path: Path,
    args: argparse.Namespace,
    command: DecideCommand,
    columns: Mapping[str, str],
) -> dict[int, tuple[Any, Any]]:
    """Each labelled row's text and truths, by its number."""
    file, questions = InputFile(path, args, command.query, [*columns.values()]), command.questions
    rows, skipped, labelled = {}, {}, []
    for row in file:
        blank = [c for n, c in columns.items() if labels.is_blank(row.values, c, questions[n].kind)]
        if blank or isinstance(row.query, Exception):
            skipped[row.number] = f"it has nothing in {blank[0]!r}" if blank else str(row.query)
            continue
        try:
            labels.refuse_unclear(row.values, {c: questions[n].kind for n, c in columns.items()})
            truths = {
                name: labels.truth_in(row.values, columns[name], question.kind, question.options)
                for name, question in questions.items()
            }
        except (ValueError, TypeError, CommandError) as error:
            raise CommandError(f"{path}, row {row.number}: {error}") from None
        rows[row.number] = row.query.text, truths
        labelled.append(row.values)
    of_tags = [column for name, column in columns.items() if questions[name].kind == "tags"]
    labels.refuse_mostly_blank(labelled, of_tags, path)
    labels.tell_of_skipped(skipped, file.total)
    return rows

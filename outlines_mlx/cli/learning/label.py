"""`label`: from an unlabelled file to a certified decider, by keys, by sheet or by a model."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...calibration.extra import library
from ...calibration.guarantees import Promise
from ...calibration.recall import recalls_of
from ...calibration.report import provenance
from ...calibration.report_json import as_data
from ...errors import PromptError
from ...questions import question_to_dict
from ...results.decision import digest
from .. import display, label_flags, models, shares
from ..commands.decide import DecideCommand
from ..console import progress, say
from ..errors import CommandError, Status, UsageError, describe, flag
from ..jobs.input import InputFile
from . import fit, label_sheet, labels, reporting

if TYPE_CHECKING:
    from ...fitting import Labelling

_TEACHER_BATCH = 32
_AS_BEGUN = ("min_recall", "encoder", "teacher", "system", "chat", "template_kwargs")
# Labels stay true under these, so a labelling that looks out of reach can go on with others.
_REVISABLE = ("max_error", "confidence", "min_recall", "encoder")


def run(args: argparse.Namespace) -> Status:
    library("sklearn.linear_model")  # A missing extra should not wait for the weights.
    answered = vars(args)["import"]
    is_live = not (args.teacher or args.export or answered)
    if is_live and not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("label needs a terminal, or else --export, --import or --teacher")
    reporting.check_replaceable(args.output, "decider", args.overwrite)
    command = DecideCommand(args)
    min_recall = labels.min_recall(args.min_recall, command.questions)
    with reporting.telling():
        recalls_of(min_recall, {name: it.options for name, it in command.questions.items()})
    inputs = _inputs(args, command)
    path = args.output.with_name(args.output.name + ".labelling")

    with _held(path), reporting.telling():
        labelling = _open(path, args, command, inputs, min_recall)
        if answered:
            label_sheet.take(labelling, answered, args.import_encoding)
        if args.teacher:
            _ask_teacher(labelling, args, command)
        elif args.export:
            label_sheet.export(labelling, args.export, args)
        elif is_live:
            from .label_screen import ask_person

            ask_person(labelling)
        _finish(labelling, args, path)
    return Status.OK


def _inputs(args: argparse.Namespace, command: DecideCommand) -> list[Any]:
    """The error for a row that has no text, so that the others keep their numbers."""
    queries = (row.query for row in InputFile(args.input, args, command.query))
    return [each if isinstance(each, Exception) else each.text for each in queries]


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    """Two people who answered into one file would be asked about the same rows."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another command is labelling into {path}") from None
        except OSError:  # Some network file systems have no locks.
            pass
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not path.stat().st_size:
                path.unlink()
            elif not isinstance(error, CommandError):
                error.add_note(f"all answers are in {path}, and the same command goes on")
            raise


def _open(
    path: Path, args: argparse.Namespace, command: DecideCommand, inputs: list[Any], min_recall: Any
) -> Labelling:
    from ...fitting import begin_labelling, journal, load_labelling, revise_labelling

    promise, seed = Promise.of(args.max_error, args.confidence), args.seed or 0
    given = {name: vars(args)[name] for name in _AS_BEGUN} | {
        **promise._asdict(),
        "seed": seed,
        "input": [None if isinstance(each, Exception) else each for each in inputs],
        "questions": {name: question_to_dict(each) for name, each in command.questions.items()},
        "wording": args.wording and models.digest(args.wording),
    }
    flags = {name: digest(value) for name, value in given.items()}
    if journal.mend(path) and journal.has_answers(path):
        then = journal.read(path)[0].get("flags", {})
        changed = [name for name in flags if flags[name] != then.get(name)]
        if other := next((name for name in changed if name not in _REVISABLE), None):
            raise CommandError(
                f"{path} was begun with another {flag(other)}; use the same, or to start again, "
                "name another --output"
            )
        if changed:
            recalls = recalls_of(min_recall, {n: it.options for n, it in command.questions.items()})
            revise_labelling(path, promise, recalls, args.encoder, flags=flags)
            say(f"the labels are kept, under another {' and '.join(map(flag, changed))}")
        labelling = load_labelling(models.load(args), path, show=progress)
        labelling._path = path
        say(f"going on from the {len(labelling.labels):,} labels in {path}")
        return labelling
    os.truncate(path, 0)  # Without an answer, a misspelt flag or question binds nobody.
    command.prepare(models.load(args))
    terms = promise, min_recall, args.encoder, args.teacher, seed
    return begin_labelling(command.task, inputs, *terms, progress, kept_in=path, flags=flags)


def _ask_teacher(labelling: Labelling, args: argparse.Namespace, command: DecideCommand) -> None:
    from ... import loading

    teacher, most = None, args.max_labels or label_flags.MAX_LABELS
    while (room := most - len(labelling._ledger.given)) > 0:
        if labelling.accepted and not labelling.outlook:
            break
        if not (
            rows := labelling.next(min(labelling._to_next_check or room, room, _TEACHER_BATCH))
        ):
            break
        teacher = teacher or loading.load(
            args.teacher, trust_remote_code=bool(args.trust_remote_code)
        )
        texts = [labelling._pool.texts[row] for row in rows]
        decisions = teacher.iter_decide(
            texts, command.questions, wording=command.wording, return_errors=True
        )
        for row, decision in zip(rows, decisions, strict=True):
            if isinstance(decision, PromptError):
                say(f"skipping row {row}: {describe(decision)}")
                labelling.skip(row)
            elif isinstance(decision, Exception):
                raise decision
            else:
                labelling.add({row: {name: answer.value for name, answer in decision.items()}})
        say(str(labelling))


def _finish(labelling: Labelling, args: argparse.Namespace, path: Path) -> None:
    if labelling.accuracy is None:
        if args.json:
            said = {"labels": provenance(args.teacher)} if args.teacher else {}
            print(json.dumps({"labelled": len(labelling.labels), "output": None, **said}))
        say(f"{labelling}; that is too few for a decider, and they are kept in {path}")
        return
    decider, found = labelling.decider(), {"shares": as_data(labelling.shares())}
    fit.save(decider, args)
    figures = {"labelled": len(labelling.labels), "output": str(args.output), **found}
    reporting.show(decider.report, args, notes=decider.notes, **figures)
    if not args.json:
        print()
        display.print_figures(shares.flattened(found))
    say(str(labelling))
    say(f"saved {decider!r}; use it with decide --decider {args.output}")

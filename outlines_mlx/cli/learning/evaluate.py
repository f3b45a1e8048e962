"""`evaluate`: measure a job's stored results against labels, and calibrate them. Loads no model."""

import argparse
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

from ...calibration import Calibration, Report, load_calibration
from ...calibration.calibrating import calibrate_rows
from ...calibration.extra import library
from ...calibration.guarantees import Promise
from ...calibration.report import Verdict, evaluate_rows
from ...calibration.truths import Numbered
from ...origins import COMPLETE
from ...results import Decision
from .. import made_with, migration
from ..console import say
from ..errors import Status
from ..jobs.answer_columns import TableRow
from ..readers.records import Cells
from . import labels, reporting
from .labelled import LabelledRows
from .outputs import StoredOutput


def run(args: argparse.Namespace) -> Status:
    library("sklearn.metrics")
    reporting.check_replaceable(args.save, "calibration", args.overwrite)
    calibrates = bool(args.save or args.max_error or args.min_recall)
    output = StoredOutput(args.results, is_raw=calibrates or bool(args.calibration))
    saved = args.calibration and load_calibration(args.calibration)
    if saved and output.settings:
        made_with.check_flags(args.calibration, saved._made_with, output.settings)

    rows = LabelledRows(output, args, saved)
    upcoming = iter(rows)
    _, (result, _) = first = next(upcoming)
    pairs = itertools.chain([first], upcoming)
    if not calibrates:
        with reporting.telling():
            report = _table_report(pairs) if isinstance(result, TableRow) else evaluate_rows(pairs)
        reporting.show(_above(_with_rows(report, rows), args.min_probability), args)
        return Status.OK

    promise = Promise.of(args.max_error, args.confidence)
    min_recall = labels.min_recall(args.min_recall, result if isinstance(result, Decision) else ())
    with reporting.telling():
        calibration = calibrate_rows(pairs, promise, rows.keys(), min_recall)
    report = _with_rows(calibration.report, rows)
    reporting.show(report, args, thresholds=calibration.thresholds, notes=calibration.notes)
    say(f"{calibration!r}; the figures are of the rows that certified it")
    if args.save:
        known = {**calibration._made_with, **_flags(output.settings, calibration)}
        dataclasses.replace(calibration, _made_with=known).save(args.save)
        say(f"saved it; for other rows, pass --calibration {args.save}")
    return Status.OK


def _with_rows(report: Report, rows: LabelledRows) -> Report:
    left_out = {**rows.left_out, **report.left_out}
    return dataclasses.replace(report, _texts=rows.texts, left_out=left_out)


def _table_report(pairs: Numbered) -> Report:
    """Of choices or questions in a CSV output, which keeps only each best answer."""
    verdicts, wholes = [], []
    for number, (row, truths) in pairs:
        own = []
        for name, answer in row.items():
            kind, value, truth = truths[name]
            verdict = Verdict(number, name, kind, value, truth, answer.confidence, answer.accepted)
            own.append(verdict._replace(reason=answer.reason))
        verdicts += own
        if len(own) > 1:
            is_right = all(each.is_right for each in own)
            confidence = math.prod(each.confidence for each in own)
            whole = Verdict(number, "", "field", True, is_right, confidence, row.accepted)
            wholes.append(whole._replace(reason=row.reason))
    return Report(tuple(verdicts), _wholes=tuple(wholes))


def _flags(settings: Cells, calibration: Calibration) -> Cells:
    """What the job file knows of the results, and they do not say themselves."""
    flags, origin = made_with.flags(settings), calibration._made_with
    if settings and COMPLETE not in origin and calibration._type != "decision":
        flags |= migration.flags_of_results(settings, origin)
    return flags


def _above(report: Report, least: float | None) -> Report:
    """With the answers and the rows accepted that are at least so confident."""
    if least is None:
        return report

    def decided(verdicts: Iterable[Verdict]) -> Any:
        return tuple(
            it if it.is_omitted else it._replace(accepted=it.confidence >= least, reason=None)
            for it in verdicts
        )

    return dataclasses.replace(
        report, _verdicts=decided(report._verdicts), _wholes=decided(report._wholes)
    )

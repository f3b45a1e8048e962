"""`evaluate`: measure a job's stored results against labels, and calibrate them. Loads no model."""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...calibration import Calibration, Report
from ...calibration.calibrating import calibrate_rows
from ...calibration.extra import library
from ...calibration.guarantees import Promise
from ...calibration.items import items_of, type_of
from ...calibration.report import evaluate_rows
from ...calibration.truths import folded, is_complete
from ...origins import COMPLETE
from ...results import Decision, from_dict
from .. import made_with, migration
from ..console import progress, say
from ..errors import CommandError, Status
from ..jobs import job_file
from ..readers import json_records
from ..readers.records import DEFAULT_COLUMN, Cells, require_columns, text_in, value_in
from ..readers.text import TextFile
from . import labels, reporting


class _Row(NamedTuple):
    text: str
    # Alike for rows that put the same before the model. Empty if that is not known.
    key: str
    result: Any
    truth: Any


def run(args: argparse.Namespace) -> Status:
    library("sklearn.metrics")
    reporting.check_replaceable(args.save, "calibration", args.overwrite)
    settings = _settings_of_job(args.results)
    saved, saved_with = made_with.load(args.calibration) if args.calibration else (None, {})
    if saved and settings:
        made_with.check_flags(args.calibration, saved_with, settings)
    calibrates = bool(args.save or args.max_error)
    rows = _read(args, settings, is_raw=calibrates or bool(saved))
    texts = {number: row.text for number, row in rows.items() if row.text}
    if not calibrates:
        decided = {
            n: (saved.apply(r.result) if saved else r.result, r.truth) for n, r in rows.items()
        }
        with reporting.telling():
            report = evaluate_rows(decided.items(), [row.text for row in rows.values()])
        reporting.show(_above(report, args.min_probability), args)
        return Status.OK

    calibration = _calibrate(rows, Promise.of(args.max_error, args.confidence))
    report = dataclasses.replace(calibration.report, _texts=texts)
    reporting.show(report, args, thresholds=calibration.thresholds, notes=calibration.notes)
    say(f"{calibration!r}; the figures are of the rows that certified it")
    if args.save:
        made_with.save(calibration, args.save, _flags(settings, calibration))
        say(f"saved it; for other rows, pass --calibration {args.save}")
    return Status.OK


def _calibrate(rows: Mapping[int, _Row], promise: Promise) -> Calibration:
    pairs = ((number, (row.result, row.truth)) for number, row in rows.items())
    with reporting.telling():
        return calibrate_rows(pairs, promise, [row.key for row in rows.values()])


def _flags(settings: Cells, calibration: Calibration) -> Cells:
    """What the job file knows of the results, and they do not say themselves."""
    flags, origin = made_with.flags(settings), calibration._made_with
    if settings and COMPLETE not in origin and calibration._type != "decision":
        flags |= migration.flags_of_results(settings, origin)
    return flags


def _above(report: Report, least: float | None) -> Report:
    """With the answers accepted that are at least so confident."""
    if least is None:
        return report
    verdicts = (each._replace(accepted=each.confidence >= least) for each in report._verdicts)
    return dataclasses.replace(report, _verdicts=tuple(verdicts))


def _settings_of_job(path: Path) -> Cells:
    """Empty if the results have been moved without their job file."""
    if not (job_path := job_file.path_of(path)).exists():
        return {}
    job = job_file.read(job_path)
    return job["settings"] | {"prior": job["prior"] or job["settings"].get("prior")}


def _lines(path: Path) -> Iterator[Cells]:
    if path.suffix.lower() == ".csv":
        raise CommandError(f"{path} lacks most probabilities; run the job with a .jsonl --output")
    for line, problem in json_records.read(TextFile(path, None)):
        is_row = isinstance(line.get("input"), dict) and isinstance(line.get("row"), int)
        if problem or not (is_row and line.keys() & {"result", "error"}):
            cause = problem or "a line lacks the keys row, input and result"
            raise CommandError(f"{path} is not the output of choice, decide or generate: {cause}")
        yield line


def _read(args: argparse.Namespace, settings: Cells, is_raw: bool) -> dict[int, _Row]:
    path, rows, skipped = args.results, {}, {}
    lines = list(_lines(path))
    known = list({name: None for line in lines for name in line["input"]})
    shown = settings.get("column") or [DEFAULT_COLUMN]
    beside = [settings[it] for it in ("image_column", "source_column") if settings.get(it)]
    # Outputs that were joined number their rows from 0 again.
    are_distinct = len({line["row"] for line in lines}) == len(lines)
    for place, line in enumerate(progress(lines, "rows", len(lines))):
        number, cells = line["row"] if are_distinct else place, line["input"]
        if "error" in line:
            skipped[number] = line["error"]
            continue
        try:
            result = _result(line, is_raw)
            columns = _columns(args, result)
            require_columns(known, columns.values(), str(path))
            result, truth = _with_truth(result, cells, columns)
        except (ValueError, TypeError) as error:
            raise CommandError(f"{path}, row {number}: {error}") from None
        if truth is None:
            skipped[number] = "it has no label"
        else:
            text = " ".join(text_in(cells, it) for it in shown).strip()
            key = "\n".join([folded(text), *(text_in(cells, it) for it in beside)])
            rows[number] = _Row(text, key.strip(), result, truth)
    if not rows:
        raise CommandError(f"{path} has no row with both a result and a label")
    labels.tell_of_skipped(skipped, len(lines))
    return rows


def _result(line: Cells, is_raw: bool) -> Any:
    if is_raw or "calibrated" not in line:
        return from_dict(line["uncalibrated" if is_raw and "uncalibrated" in line else "result"])
    if isinstance((stored := line["calibrated"]).get("type"), str):
        return from_dict(stored)
    return {pointer: from_dict(answer) for pointer, answer in stored.items()}


def _columns(args: argparse.Namespace, result: Any) -> dict[str, str]:
    names = list(result) if isinstance(result, Decision) else [""]
    columns = labels.label_columns(args.label_column, names)
    if args.save:
        labels.require_all(columns, names)
    return columns


def _with_truth(result: Any, cells: Cells, columns: Mapping[str, str]) -> tuple[Any, Any]:
    """The part of `result` that has labels, and its truth: None if the row is unlabelled."""
    if type_of(result) == "record":
        is_blank = labels.is_blank(cells, columns[""], "field")
        return result, None if is_blank else value_in(cells, columns[""])
    if isinstance(result, Decision):
        result = Decision({name: result[name] for name in columns}, result.usage)
    truths, items = {}, items_of(result)
    labels.refuse_unclear(cells, {columns[item.name]: item.answer.kind for item in items})
    for name, _, answer, *_ in items:
        if labels.is_blank(cells, columns[name], answer.kind):
            return result, None
        options = answer.probabilities
        truths[name] = labels.truth_in(
            cells, columns[name], answer.kind, options, is_complete(answer)
        )
    return result, truths if isinstance(result, Decision) else truths[""]

"""`fit --schema`: learn an extractor from documents and their right records."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from ...calibration.extra import library
from ...calibration.guarantees import Promise
from ...errors import PromptError
from .. import made_with, models
from ..commands.extract import ExtractCommand
from ..commands.fields import pointers_by_name
from ..console import say
from ..errors import Status, describe
from ..jobs.documents import open_rows
from ..readers.records import matches, value_in
from . import labels, reporting

_WHOLE_RECORDS = "record"


def run(args: argparse.Namespace) -> Status:
    library("sklearn.metrics")  # A missing extra should not wait for the weights.
    reporting.check_replaceable(args.output, "extractor", args.overwrite)
    command = ExtractCommand(args)
    rows = _read(args.input, args, command)
    to_certify = args.certify and _read(args.certify, args, command)
    command.prepare(models.load(args))

    from ...fitting.extractor_training import fit_extractor

    options = command.library_options(command.options)
    promise = Promise.of(args.max_error, args.confidence)
    with reporting.telling():
        extractor = fit_extractor(
            command.model,
            command.schema,
            options,
            rows,
            to_certify,
            promise,
            labels.min_recall(args.min_recall, ()),
        )
    task = extractor._task
    known = {**task.calibration._made_with, **made_with.flags({"template": args.template})}
    task.calibration = dataclasses.replace(task.calibration, _made_with=known)
    extractor.save(args.output)
    reporting.show(extractor.report, args, notes=extractor.notes, output=str(args.output))
    say(f"saved {extractor!r}; use it with extract --extractor {args.output}")
    return Status.OK


def _read(
    path: Path, args: argparse.Namespace, command: ExtractCommand
) -> dict[int, tuple[Any, Any]]:
    """Each labelled row's document and record, by its number."""
    fields, named = pointers_by_name(command.schema), args.label_column
    if not named:
        present = open_rows(path, args, command.query, ()).columns
        named = [name for name in fields if matches(present, name)]
        if not named or (matches(present, _WHOLE_RECORDS) and _WHOLE_RECORDS not in fields):
            named = [_WHOLE_RECORDS]
    columns = labels.field_columns(named, fields, are_all=True)
    table, rows, skipped = open_rows(path, args, command.query, [*columns.values()]), {}, {}
    for number, cells, _, query in table:
        if isinstance(query, Exception):
            skipped[number] = str(query)
        elif all(labels.is_blank(cells, column, "field") for column in columns.values()):
            skipped[number] = "it has no label"
        else:
            truths = {pointer: value_in(cells, column) for pointer, column in columns.items()}
            try:
                rows[number] = command.document(query), truths.get("", truths)
            except PromptError as error:
                skipped[number] = describe(error)
    labels.tell_of_skipped(skipped, table.total)
    return rows

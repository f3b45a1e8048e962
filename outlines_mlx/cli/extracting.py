"""`extract` on named files, or as a job, and the page to review either on."""

import argparse
import contextlib
import dataclasses
import heapq
import json
import sys
from pathlib import Path

from ..documents import parse_document
from ..errors import PromptError
from ..files import write_text
from ..results import Extraction
from ..results.review import review_html
from . import display, models, single
from .commands.base import Query
from .commands.extract import ExtractCommand
from .console import printable, say
from .errors import Status, UsageError, describe
from .jobs import job
from .jobs.processes import is_launched

# A page holds the pictures of its documents.
_MOST_ON_A_PAGE = 25


def run(args: argparse.Namespace) -> Status:
    command = ExtractCommand(args)
    if args.show_prompt:
        only = None if args.input else next(iter(_named(command, args).values()))
        return single.show_prompt(command, args, only)
    if not args.output:
        return _run_on_files(command, args)
    return job.run(command, args, _write_page_of_job if args.html else None)


def _named(command: ExtractCommand, args: argparse.Namespace) -> dict[str, Query]:
    if args.files not in ([], [Path("-")]):
        if len(args.files) == 1:  # A fault shows before the model is loaded.
            query = Query("", file=args.files[0])
            return {str(args.files[0]): query._replace(file=command.document(query))}
        return {str(path): Query("", file=path) for path in args.files}
    if sys.stdin.isatty():
        raise UsageError("name a file, send one to standard input, or use --input")
    name = "standard input"
    return {name: Query("", file=parse_document(sys.stdin.buffer.read(), name, **command.reading))}


def _run_on_files(command: ExtractCommand, args: argparse.Namespace) -> Status:
    if is_launched():
        raise UsageError("ranks share the rows of a job, so under a launcher --output is needed")
    queries = _named(command, args)
    command.prepare(models.load(args))
    screen = display.Screen() if sys.stdout.isatty() and not args.json else None
    are_several, status, results = len(args.files) > 1, Status.OK, {}
    for name, outcome in zip(queries, command.run(list(queries.values())), strict=True):
        result = outcome if isinstance(outcome, Exception) else command.finish(outcome)
        if isinstance(result, Exception):
            if not are_several:
                raise result
            status, cause = Status.ROWS_FAILED, describe(result)
            say(f"error: {cause}" if name in cause else f"error: {name}: {cause}")
            if args.json:
                print(json.dumps({"file": name, "error": cause}))
            continue
        final = command.calibrated(result)
        if args.html:
            results[name] = final
        if args.json:
            print(json.dumps({"file": name, **final.to_dict()}))
        else:
            _show(final, name if are_several else None, screen)
    if results:
        _write_page(args.html, results, len(queries))
    return status


def _show(result: Extraction, name: str | None, screen: display.Screen | None) -> None:
    if screen:
        screen.extraction(result, name)
    else:
        record = json.dumps(result.fields[""].value, ensure_ascii=False)
        print(record if name is None else f"{printable(name)}\t{record}")
        doubtful = (
            f"{pointer} ({field.reason})"
            for pointer, field in result.fields.items()
            if field.reason and not isinstance(field.value, dict | list)
        )
        if listed := ", ".join(doubtful):
            say(f"{name + ': ' if name else ''}not accepted: {listed}")
    if result.accepted is not None:
        display.tell_verdict(result.reason, screen)


def _write_page_of_job(done: job.FileJob) -> None:
    """From the stored results, so that it covers those of earlier runs too."""
    from .learning.outputs import StoredOutput

    command, args = done.command, done.args
    assert isinstance(command, ExtractCommand)
    stored = zip(done.input, StoredOutput(args.output, is_raw=False), strict=True)
    rows = ((row, each.result) for row, each in stored if each.error is None)
    results = {}
    for row, result in heapq.nsmallest(_MOST_ON_A_PAGE, rows, lambda pair: _sureness(pair[1])):
        name = f"row {row.number}"
        if isinstance(row.query, Query) and row.query.file:
            name = str(row.query.file)
            with contextlib.suppress(PromptError):  # It has been moved away. Its text is stored.
                document = command.document(row.query)
                result = dataclasses.replace(result, _pages=getattr(document, "pages", ()))
        results[name] = result
    _write_page(args.html, results, done.input.total)


def _write_page(path: Path, results: dict[str, Extraction], total: int) -> None:
    shown = dict(heapq.nsmallest(_MOST_ON_A_PAGE, results.items(), lambda it: _sureness(it[1])))
    note = f"{len(shown):,} of {total:,} documents, the least sure first." if total > 1 else ""
    write_text(path, review_html(shown, standalone=True, note=note))


def _sureness(result: Extraction) -> tuple[bool, float]:
    return bool(result.accepted), result.fields[""].confidence

"""`outlines-mlx check`: a table of errors and times, in Markdown, to paste into a report."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from typing import TYPE_CHECKING

from . import flags, models
from .console import printable, say
from .errors import Status, UsageError

if TYPE_CHECKING:
    from ..checking import Finding

_COLUMNS = {
    "work": 24,
    "fast paths": 36,
    "numbers": 7,
    "error": 7,
    "allowed": 7,
    "ours, s": 7,
    "mlx-lm, s": 9,
    "speed-up": 8,
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", **flags.SWITCH, help="print the findings as JSON")


def run(args: argparse.Namespace) -> Status:
    if args.vision is not None:
        raise UsageError("check compares with mlx-lm, which reads no pictures; leave --vision out")
    model = models.load(args)
    from .. import checking

    about = {"model": args.model, **checking.describe(model)}
    if not args.json:
        for name, text in about.items():
            print(f"- {name.replace('_', ' ')}: {printable(text)}")
        print(f"\n{_line(*_COLUMNS)}\n{_line(*('-' * width for width in _COLUMNS.values()))}")
    findings = []
    for finding in checking.examine(model):
        findings.append(finding)
        if not args.json:
            print(_row(finding), flush=True)

    wrong = [each.work for each in findings if not each.is_right]
    if args.json:
        print(json.dumps({**about, "is_right": not wrong, "findings": [*map(_plain, findings)]}))
    else:
        _print_failures(findings)
    if wrong:
        say(f"error: the numbers are not right for {', '.join(wrong)}; please report this output")
    return Status.ERROR if wrong else Status.OK


def _row(finding: Finding) -> str:
    ours, theirs = finding.seconds, finding.peer_seconds
    verdict = "right" if finding.is_right else "FAILED" if finding.failure else "WRONG"
    errors = ["" if each is None else f"{each:.1e}" for each in (finding.error, finding.allowed)]
    times = ["" if each is None else f"{each:.2f}" for each in (ours, theirs)]
    ratio = f"{theirs / ours:.2f}x" if ours and theirs else ""
    return _line(finding.work, finding.paths, verdict, *errors, *times, ratio)


def _line(*cells: str) -> str:
    return f"| {' | '.join(map(str.ljust, cells, _COLUMNS.values()))} |"


def _print_failures(findings: list[Finding]) -> None:
    for each in findings:
        for side, failure in ("outlines-mlx", each.failure), ("mlx-lm", each.peer_failure):
            if failure:
                print(f"\nOn {each.work}, {side} raised {printable(failure)}")


def _plain(finding: Finding) -> dict[str, object]:
    """JSON has no NaN, which is just what a broken device may give."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in dataclasses.asdict(finding).items()
    }

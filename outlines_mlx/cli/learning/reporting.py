"""What `fit` and `evaluate` print and write."""

import argparse
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ...calibration import Report, stored
from ...files import write_text
from ..console import say
from ..errors import CommandError, UsageError


@contextlib.contextmanager
def telling() -> Iterator[None]:
    """The library's warnings as notices, without a line of code, and its errors with their row."""
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: say(str(message))
        try:
            yield
        except (ValueError, TypeError) as error:
            if str(error).startswith("min_recall"):
                message = re.sub(r"as in \{.*", "as in QUESTION=LABEL=R", str(error))
                raise UsageError(message.replace("min_recall", "--min-recall")) from None
            if getattr(error, "index", None) is None:
                raise
            raise CommandError(str(error)) from None


def check_replaceable(path: Path | None, kind: str, overwrite: bool) -> None:
    """Only an earlier file of the same kind is written over."""
    if path and path.is_file() and path.stat().st_size and not overwrite:
        try:
            with stored.opened(path, kind):
                pass
        except ValueError:
            raise CommandError(
                f"{path} exists and is no {kind}; to replace it, pass --overwrite"
            ) from None


def show(report: Report, args: argparse.Namespace, **more: object) -> None:
    print(json.dumps(report.to_dict() | more) if args.json else report)
    if args.html:
        write_text(args.html, report.to_html())

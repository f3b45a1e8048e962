"""`run`: a task of the user's own, on each row of a file."""

from __future__ import annotations

import argparse
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...options import PromptOptions
from .. import models
from ..errors import CommandError, UsageError
from ..readers.records import Cells
from .base import Command, Result, verdict_on

if TYPE_CHECKING:
    from ...tasks import Task


class RunCommand(Command):
    accepted = PromptOptions

    def __init__(self, args: argparse.Namespace) -> None:
        from ...tasks import Task

        super().__init__(args)
        file, _, name = args.task.rpartition(":")
        if not (file and name.isidentifier()):
            raise UsageError(f"name a task as FILE.py:CLASS, not {args.task!r}")
        path = Path(file).expanduser()
        self.settings |= {"class": name, "task file": models.digest(path)}
        found = runpy.run_path(str(path)).get(name)
        if not (isinstance(found, type) and issubclass(found, Task)):
            raise CommandError(f"{path} has no subclass of outlines_mlx.tasks.Task named {name}")
        self._class = found

    def build(self, options: dict[str, Any]) -> Task[Any]:
        return self._class(self.model)

    def finish(self, result: object) -> Result | Exception:
        if not isinstance(result, Result):
            kind = type(result).__name__
            raise CommandError(f"a task must give Completions, Rankings or Decisions, not {kind}")
        return super().finish(result)

    def cells(self, result: Result, row: Cells) -> Cells:
        return verdict_on(self.calibrated(result)) if self.calibration else {}

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        accepted = sum(bool(cells.get("accepted")) for cells in rows)
        return {"accepted": accepted} if self.calibration else {}

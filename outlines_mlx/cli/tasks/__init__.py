"""What `choice`, `generate` and `score` ask of the model, for one prompt and a file alike."""

import argparse

from .base import Item, Result, Task
from .choice import Choice
from .generate import Generate
from .score import Score

__all__ = ["Choice", "Generate", "Item", "Result", "Score", "Task", "from_arguments"]

_BY_COMMAND: dict[str, type[Task]] = {"choice": Choice, "generate": Generate, "score": Score}


def from_arguments(args: argparse.Namespace) -> Task:
    return _BY_COMMAND[args.command](args)

"""Each command turns its flags into a task, and presents its results."""

from .base import Command
from .choice import ChoiceCommand
from .decide import DecideCommand
from .generate import GenerateCommand
from .run import RunCommand
from .score import ScoreCommand

COMMANDS: dict[str, type[Command]] = {
    "choice": ChoiceCommand,
    "decide": DecideCommand,
    "generate": GenerateCommand,
    "run": RunCommand,
    "score": ScoreCommand,
}

"""What each command asks of the model, for one prompt and a file alike."""

from .base import Command
from .choice import ChoiceCommand
from .decide import DecideCommand
from .generate import GenerateCommand
from .score import ScoreCommand

COMMANDS: dict[str, type[Command]] = {
    "choice": ChoiceCommand,
    "decide": DecideCommand,
    "generate": GenerateCommand,
    "score": ScoreCommand,
}

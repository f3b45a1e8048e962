"""What `choice`, `generate` and `score` ask of the model, for one prompt and a file alike."""

from .base import Command
from .choice import ChoiceCommand
from .generate import GenerateCommand
from .score import ScoreCommand

COMMANDS: dict[str, type[Command]] = {
    "choice": ChoiceCommand,
    "generate": GenerateCommand,
    "score": ScoreCommand,
}

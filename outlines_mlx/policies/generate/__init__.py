"""Writing an output token by token: reasoning first, then an answer or calls of tools."""

from ...constraints.constraint import Language
from ...engine.protocol import Policy
from ...results import Completion
from ..task import Task
from .answers import answer
from .calls import Turn
from .thinking import think
from .toolbox import Toolbox

__all__ = ["Toolbox", "generate", "think"]


def generate(task: Task, language: Language | None) -> Policy[Completion]:
    task = yield from think(task)
    if task.options.tools:
        return (yield from Turn(task, language).run())
    return (yield from answer(task, language))

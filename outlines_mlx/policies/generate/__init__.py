"""Writing an output token by token: reasoning first, then an answer or calls of tools."""

from ...constraints.constraint import Language
from ...engine.protocol import Policy
from ...results import Completion
from ..context import RequestContext
from .answers import answer
from .calls import ToolTurn
from .single_turn import SingleTurn
from .thinking import think
from .toolbox import Toolbox

__all__ = ["Toolbox", "generate", "think"]


def generate(ctx: RequestContext, language: Language | None) -> Policy[Completion]:
    ctx = yield from think(ctx)
    if ctx.options.tools:
        turn = SingleTurn if ctx.prompt.to_answer else ToolTurn
        return (yield from turn(ctx, language).run())
    return (yield from answer(ctx, language))

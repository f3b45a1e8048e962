"""What Outlines 1.x passes to a model in place of an output type: a logits processor."""

from typing import Any

from outlines.backends.llguidance import LLGuidanceLogitsProcessor
from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor
from outlines.processors import OutlinesLogitsProcessor

from ..constraints.backends.llguidance.matcher import LLGrammar
from ..constraints.backends.outlines_core import StockIndex
from ..constraints.constraint import Constraint, Language, State, language_of
from ..engine import numerics
from ..errors import ConstraintError
from ..tokens.vocabulary import Vocabulary


class ConstraintProcessor(OutlinesLogitsProcessor):
    """A generator's `logits_processor`.

    Our model takes the constraint out of it. Called by anything else, it masks token by token.
    """

    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        super().__init__("mlx")
        self.constraint = constraint
        self._vocabulary = vocabulary
        self._states: list[State] = []

    def reset(self) -> None:
        self._states = []

    def process_logits(self, input_ids: Any, logits: Any) -> Any:
        vocabulary = self._vocabulary
        for state, token in zip(self._states, input_ids[:, -1].tolist(), strict=False):
            if token not in vocabulary.end_tokens and not state.advance(token):
                raise ConstraintError(f"token {token} was generated, but is not legal here")
        grammar = language_of(self.constraint).held_to(None).grammar
        self._states = self._states or [grammar.start(vocabulary) for _ in range(len(logits))]
        masks = [state.mask() for state in self._states]
        return logits + numerics.masks_to_bias(masks, vocabulary.width)


def language_in(processor: Any) -> Language | None:
    """The language of a processor that only masks. Outlines' own would need Metal to run."""
    if isinstance(processor, ConstraintProcessor):
        return language_of(processor.constraint)
    if type(processor) is LLGuidanceLogitsProcessor:
        return Language(LLGrammar(processor.grammar, "grammar"))
    if type(processor) is OutlinesCoreLogitsProcessor:
        return Language(StockIndex(processor.index))
    return None

"""Text without a constraint, kept clear of the markup of a chat."""

import dataclasses
import math
from typing import Any

from ...chat.reasoning import first_marker
from ...engine.protocol import Policy
from ...results import Completion
from ..context import RequestContext
from ..healing import healed_start
from .thinking import reason
from .writer import Writer


def free_text(ctx: RequestContext, limit: int) -> Policy[Completion]:
    writer = FreeWriter(ctx, limit)
    if thought := (yield from writer.run()):
        return (yield from free_text(thought, limit - thought.reasoning_tokens))
    return writer.completion()


class FreeWriter(Writer):
    """Some models open a think block whatever their template says, but only at the very start."""

    def __init__(self, ctx: RequestContext, limit: int) -> None:
        tag = ctx.encoder.control.closing_tag if ctx.prompt.is_chat else ""
        stop_at = (*ctx.options.stop_at, tag) if tag else ctx.options.stop_at
        options = dataclasses.replace(ctx.options, stop_at=stop_at)
        super().__init__(dataclasses.replace(ctx, options=options), healed_start(ctx, None), limit)
        self._given, self._budget = ctx, limit
        prompt, reasoning = ctx.prompt, ctx.encoder.format.reasoning
        # They are banned by a bias and not by a mask, so that every token keeps its probability.
        markers = ctx.encoder.control.markers.difference(ctx.vocabulary.end_tokens)
        self._banned = markers if prompt.is_chat else frozenset()
        self._marker = self._trigger = b""
        if reasoning and not reasoning.is_channel and prompt.is_at_answer and ctx.reasoning is None:
            self._marker = reasoning.start.encode()
            self._trigger = first_marker(reasoning.start).encode()

    def run(self) -> Policy[RequestContext | None]:
        """Write the text. If the model reasons instead, return what follows that."""
        yield from self.write()
        if not self._has_opened_reasoning():
            self.flush()
            return None
        ctx, context = self._given, self._reasoning_context()
        budget = self._budget - len(context) + len(ctx.prompt.tokens)
        return (yield from reason(ctx, budget, context))

    def completion(self) -> Completion:
        stop = self.speller.stop_string
        is_cut = not (self.end or stop or self._is_interrupted())
        completion = self._given.completion(
            self.speller, self.end, finish_reason="length" if is_cut else "stop"
        )
        if stop in self._given.options.stop_at:
            return completion
        return dataclasses.replace(completion, stop_string=None)

    def _is_interrupted(self) -> bool:
        return self._has_opened_reasoning()

    def _has_opened_reasoning(self) -> bool:
        return bool(self._trigger) and self._written.lstrip().startswith(self._trigger)

    def _reasoning_context(self) -> list[int]:
        """The prompt, and the whole of the marker that the model has begun."""
        rest = self._marker.removeprefix(self._written.lstrip())
        missing = "" if rest == self._marker else rest.decode()
        return self.context + self._ctx.encoder.encode_markup(b"", missing)

    def _commit(self, token: int) -> None:
        lead = self._ctx.prompt.lead.encode()
        if not self.output and lead and self._ctx.vocabulary.spellings[token].startswith(lead):
            self.speller.skip = len(lead)
        super()._commit(token)
        begun = self._written.lstrip()[: len(self._trigger)] if self._trigger else b""
        if not self._trigger.startswith(begun):
            self._trigger = b""

    def _may_draft(self) -> bool:
        # Until the text shows that it is no marker, the bias may change with each token.
        return super()._may_draft() and not self._trigger

    def _bias(self) -> dict[Any, float]:
        opener = self._ctx.encoder.control.ids.get(self._trigger.decode())
        return super()._bias() | {token: -math.inf for token in self._banned if token != opener}

    def flush(self) -> None:
        self._trigger = b""
        super().flush()

    def _settled(self) -> int:
        # The text may yet turn out to be a marker.
        return 0 if self._trigger else super()._settled()

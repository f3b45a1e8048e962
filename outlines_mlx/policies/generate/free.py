"""Text without a constraint, kept clear of the markup of a chat."""

import dataclasses
import math
from typing import Any

from ...chat.reasoning import first_marker
from ...engine.protocol import Policy
from ...results import Completion
from ..healing import start_of
from ..task import Task
from .thinking import reason
from .writer import Writer


def free_text(task: Task, limit: int) -> Policy[Completion]:
    tag = task.encoder.control.closing_tag * task.prompt.is_chat
    stop_at = (*task.options.stop_at, tag) if tag else task.options.stop_at
    options = dataclasses.replace(task.options, stop_at=stop_at)
    writer = _FreeWriter(dataclasses.replace(task, options=options), limit)
    yield from writer.write(until=writer.has_opened_reasoning)
    if writer.has_opened_reasoning():
        context = writer.reasoning_context()
        task = yield from reason(task, limit - len(context) + len(task.prompt.tokens), context)
        return (yield from free_text(task, limit - task.reasoning_tokens))
    writer.flush()
    stopped = writer.end or writer.speller.stop_string
    completion = task.completion(
        writer.speller, writer.end, finish_reason="stop" if stopped else "length"
    )
    if completion.stop_string in task.options.stop_at:
        return completion
    return dataclasses.replace(completion, stop_string=None)


class _FreeWriter(Writer):
    """Some models open a think block whatever their template says, but only at the very start."""

    def __init__(self, task: Task, limit: int) -> None:
        super().__init__(task, start_of(task, None), limit)
        prompt, reasoning = task.prompt, task.encoder.format.reasoning
        # They are banned by a bias and not by a mask, so that every token keeps its probability.
        markers = task.encoder.control.markers.difference(task.vocabulary.end_tokens)
        self._banned = markers if prompt.is_chat else frozenset()
        self._marker = self._trigger = b""
        if (
            reasoning
            and not reasoning.is_channel
            and prompt.is_at_answer
            and task.reasoning is None
        ):
            self._marker = reasoning.start.encode()
            self._trigger = first_marker(reasoning.start).encode()

    def has_opened_reasoning(self) -> bool:
        return bool(self._trigger) and self._written.lstrip().startswith(self._trigger)

    def reasoning_context(self) -> list[int]:
        """The prompt, and the whole of the marker that the model has begun."""
        rest = self._marker.removeprefix(self._written.lstrip())
        begun = rest != self._marker
        return self._context + self._task.encoder.encode_markup(b"", rest.decode() * begun)

    def _commit(self, token: int) -> None:
        lead = self._task.prompt.lead.encode()
        if not self.output and lead and self._task.vocabulary.spellings[token].startswith(lead):
            self.speller.skip = len(lead)
        super()._commit(token)
        begun = self._written.lstrip()[: len(self._trigger)] if self._trigger else b""
        if not self._trigger.startswith(begun):
            self._trigger = b""

    def _bias(self) -> dict[Any, float]:
        opener = self._task.encoder.control.ids.get(self._trigger.decode())
        return super()._bias() | {token: -math.inf for token in self._banned if token != opener}

    def flush(self) -> None:
        self._trigger = b""
        super().flush()

    def _stream(self, count: int) -> None:
        if not self._trigger:  # Until then, the text may yet turn out to be a marker.
            super()._stream(count)

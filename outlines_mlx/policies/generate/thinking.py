"""Free reasoning inside a think block, before the answer."""

import dataclasses

from ...constraints.constraint import FreeText
from ...engine.protocol import Policy
from ..task import Task
from .writer import Writer


def think(task: Task) -> Policy[Task]:
    """`task` with the open think block at the end of its prompt filled in and closed."""
    if not task.prompt.is_thinking:
        return task
    return (yield from reason(task, task.options.thinking or 0))


def reason(task: Task, budget: int, opening: tuple[int, ...] = ()) -> Policy[Task]:
    """Reason after `opening`. The model may not end its turn here: the answer is still to come."""
    assert task.encoder.think is not None
    closing = list(task.encoder.think.end)
    prompt = task.prompt.tokens + list(opening)
    inner = dataclasses.replace(
        task,
        prompt=dataclasses.replace(task.prompt, tokens=prompt),
        options=dataclasses.replace(task.options, stop_at=(), top_logprobs=0),
        streams=False,
    )
    room = task.room(len(prompt) + len(closing))
    # The answer keeps its `max_tokens`, or half of the room if that is less.
    limit = int(min(budget, max(room - task.options.max_tokens, room / 2)))
    writer = Writer(inner, FreeText(task.vocabulary.endless_mask), limit)
    yield from writer.write(until=lambda output: output[-len(closing) :] == closing)

    thought = writer.output
    if thought[-len(closing) :] == closing:
        thought = thought[: -len(closing)]
    tokens = prompt + thought + closing
    task.encoder.check_fits("the prompt with its think block", len(tokens))
    return dataclasses.replace(
        task,
        prompt=dataclasses.replace(task.prompt, tokens=tokens, is_thinking=False),
        reasoning=task.vocabulary.decode(thought).decode(errors="replace"),
        reasoning_tokens=len(tokens) - len(task.prompt.tokens),
    )

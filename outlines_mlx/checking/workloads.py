"""The work that is checked. Together it takes every fast path, in some 5,000 positions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from pydantic import BaseModel, Field

from ..compat.processor import ConstraintProcessor
from ..model import Model
from ..results import Completion

# Prompts as token ids, each with what we made of it.
Outputs = list[tuple[list[int], Completion]]

# Metal attends with another kernel from 1,024 keys on, and most sliding windows are shorter.
_LONG_PROMPT = 1100
_ROWS = 16
_TOP = 5
_TICKET = (
    "Extract a support ticket as JSON: Hi, I'm Dana Reyes. Order 48213 arrived with a cracked "
    "screen and I want my money back today."
)
_PLACES = ["harbour", "market", "station", "library", "orchard", "bridge", "school"]
_EVENTS = ["opened late", "was crowded", "lost power", "stayed quiet", "had visitors"]


class Ticket(BaseModel):
    customer_name: str = Field(max_length=24)
    product_category: Literal["billing", "shipping", "hardware", "software"]
    wants_refund: bool
    order_number: int = Field(ge=0, le=99999)


@dataclass(frozen=True)
class Workload:
    name: str
    paths: str
    ours: Callable[[], Outputs]
    # mlx-lm's way to write as much as we did. A workload without one is not timed, and finds
    # the prefix cache as the one before left it.
    peer: Callable[[Outputs], object] | None = None


def workloads(model: Model) -> Iterator[Workload]:
    length = min(_LONG_PROMPT, (model.context_length or 1 << 30) - 64)
    days = zip(range(length // 4), itertools.cycle(_PLACES), itertools.cycle(_EVENTS))
    diary = " ".join(f"On day {day} the {place} {event}." for day, place, event in days)
    long = model.mlx_tokenizer.encode(diary, verbose=False)[:length]
    # These are of uneven lengths, and no two begin alike but by chance.
    pieces = [long[7 * row : 8 * row + 8] for row in range(_ROWS)]
    story = model.render("Write a long story about a lighthouse.", tokenize=True)
    ticket = model.render(_TICKET, tokenize=True)
    news = model.render("What happened in town today?", tokenize=True)

    def writing(prompts: list[list[int]], count: int) -> Callable[[], Outputs]:
        def write() -> Outputs:
            results = model.complete_batch(prompts, max_tokens=count, top_logprobs=_TOP)
            return list(zip(prompts, results, strict=True))

        return write

    def record() -> Outputs:
        return [(ticket, model.complete(ticket, Ticket, top_logprobs=_TOP))]

    def ranking() -> Outputs:
        labels = [f"The {place} {event}" for place in _PLACES for event in _EVENTS]
        return [(news, each.completion) for each in model.rank(news, labels)]

    peer = _MlxLm(model)
    yield Workload("48 free tokens", "running ahead", writing([story], 48), peer.one_row)
    yield Workload(f"{_ROWS} uneven prompts", "batching", writing(pieces, 12), peer.batch)
    yield Workload("a JSON record", "forced tokens, drafts, ranked fields", record, peer.masked)
    yield Workload("35 labels", "tree, float32 output layer", ranking)
    yield Workload(f"a prompt of {length:,} tokens", "prefill", writing([long], 4), peer.one_row)
    followers = [long[:-4] + piece[:6] for piece in pieces]
    yield Workload(f"{_ROWS} rows after it", "prefix cache, shared prefix", writing(followers, 6))


class _MlxLm:
    """It is not asked for alternatives, prefills in steps as long as ours, and batches all rows."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._step = model._engine.limits.tokens

    def one_row(self, outputs: Outputs) -> None:
        ((prompt, ours),) = outputs
        list(self._steps(prompt, ours.scored_tokens))

    def masked(self, outputs: Outputs) -> None:
        ((prompt, _),) = outputs
        model = self._model
        mask = ConstraintProcessor(model.compile(Ticket), model._encoder.vocabulary)
        for token, _ in self._steps(prompt, 1024, [mask]):
            if token in model.end_token_ids:
                return

    def batch(self, outputs: Outputs) -> None:
        rows = len(outputs)
        generator = BatchGenerator(
            self._model.model, completion_batch_size=rows, prefill_batch_size=rows
        )
        try:
            counts = [ours.scored_tokens for _, ours in outputs]
            generator.insert([prompt for prompt, _ in outputs], max_tokens=counts)
            while generator.next_generated():
                pass
        finally:
            generator.close()

    def _steps(
        self, prompt: list[int], count: int, processors: Sequence[ConstraintProcessor] = ()
    ) -> Iterator[tuple[int, mx.array]]:
        return generate_step(
            mx.array(prompt),
            self._model.model,
            max_tokens=count,
            logits_processors=list(processors),
            prefill_step_size=self._step,
        )

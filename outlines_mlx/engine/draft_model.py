"""A smaller network with the same token ids, which guesses what the main one will sample."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ..errors import LoadError
from .engine import Engine
from .jobs import Job, OpenJob
from .network import Network
from .protocol import DraftModelCosts, ForwardRequest, HitRate, LogitsResult

if TYPE_CHECKING:
    from .scheduler import Scheduler

# Output layers of one family differ by at most this many ids of padding.
_MAX_PADDING = 1024
# An output is expected to go on for as many passes as it has had, and for this many at least.
_MIN_EXPECTED_PASSES = 32
_MEMORY_SHARE = 4  # Its rows may take a quarter as much as the main model's.


def draft_model_for(
    main: Engine, module: nn.Module, text_tokens: int, context_length: int | None
) -> DraftModel | None:
    """The ids below `text_tokens` are the tokenizer's own, without those that were added."""
    wanted = main.profile.logit_width
    width = module(mx.array([[0]]), cache=make_prompt_cache(module)).shape[-1]
    if width < min(text_tokens, wanted) or width > wanted + _MAX_PADDING:
        raise LoadError(
            f"draft_model has {width:,} token ids, and the model {wanted:,}; "
            "it needs the same ones, as a smaller model of the same family has"
        )
    engine = Engine(module, text_tokens, context_length)
    if main.profile.paths.rewinding and engine.profile.paths.rewinding:
        engine.network = _ResizedNetwork(module, wanted)
        engine.prefix_cache = main.prefix_cache._make_companion()
        engine.batch_bytes = main.batch_bytes // _MEMORY_SHARE
        return DraftModel(engine, defaultdict(HitRate))
    logging.getLogger("outlines_mlx").warning(
        "outlines_mlx: draft_model is not used, as the cache of %s cannot step back.",
        "that network" if main.profile.paths.rewinding else "the model",
    )
    return None


class DraftModel(NamedTuple):
    engine: Engine
    hit_rates: dict[Hashable, HitRate]


class _ResizedNetwork(Network):
    """Logits as wide as the main model's, so that they take its masks and its noise."""

    def __init__(self, module: nn.Module, width: int) -> None:
        super().__init__(module)
        self._width = width

    def forward(self, *args: Any, **kwargs: Any) -> mx.array:
        logits = super().forward(*args, **kwargs)[:, : self._width]
        missing = self._width - logits.shape[1]
        return (
            mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf) if missing else logits
        )


class DraftRunner:
    """Keeps a row of the draft model beside each job of the main one that asks it."""

    def __init__(self, model: DraftModel, scheduler: Scheduler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._twins: dict[Job, OpenJob] = {}

    def costs_for(self, job: Job, rows: int) -> DraftModelCosts | None:
        """None if the draft model cannot serve this job."""
        engine, length, twin = self._model.engine, len(job.forward.tokens), self._twins.get(job)
        if twin and twin.done:
            return None
        # What the main model found in its prefix cache is likely to be wanted again.
        known = min(twin.row.cached_len if twin else job.progress.cached_tokens, length - 1)
        costs = engine.limits.costs
        catching_up = costs.seconds(1, length - known, known) - costs.seconds(1, 1, known)
        expected = max(_MIN_EXPECTED_PASSES, job.progress.forward_passes)
        share = rows * max(0, catching_up) / max(1, min(expected, job.forward.reserve))
        return DraftModelCosts(costs.seconds(rows, 1, length) + share, self._model.hit_rates)

    def answer(self, requests: dict[Job, ForwardRequest]) -> dict[Job, LogitsResult | None]:
        """Each request has one query. A row that fails has no result, now or later."""
        for job, request in requests.items():
            if job not in self._twins:
                self._twins[job] = OpenJob()
            twin = self._twins[job]
            if self._can_read(request):
                twin.forward = request
            else:
                self._scheduler.cancel(twin)
        twins = {job: self._twins[job] for job in requests}
        self._scheduler.answer([twin for twin in twins.values() if not twin.done])
        return {job: None if twin.done else twin.results[0] for job, twin in twins.items()}

    def release(self, running: Sequence[Job]) -> None:
        for job in self._twins.keys() - running:
            self._scheduler.cancel(self._twins.pop(job))

    def _can_read(self, request: ForwardRequest) -> bool:
        """The main model may have a longer context, and more added tokens, such as a picture's."""
        engine = self._model.engine
        fits = len(request.tokens) <= (engine.context_length or mx.inf)
        return fits and max(request.tokens) < engine.profile.logit_width


def check_same_tokens(tokenizer: Any, draft_tokenizer: Any) -> None:
    """Either may have added tokens where the other has none."""
    ours, theirs = (
        {token: piece for piece, token in each.get_vocab().items()}
        for each in (tokenizer, draft_tokenizer)
    )
    for token in range(max(tokenizer.vocab_size, draft_tokenizer.vocab_size)):
        if ours.get(token) != theirs.get(token):
            raise LoadError(
                f"draft_model has other token ids: {token} is {theirs.get(token)!r} there, and "
                f"{ours.get(token)!r} in the model; take a smaller model of the same family"
            )

"""One forward pass in three parts, none of which waits for the device but the last."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from .costs import PassTimer, Shape
from .device import Limits
from .engine import Engine
from .kv.manager import CacheManager
from .kv.tape import Tape
from .layout import Layout, bucket_size
from .pooler import Pooler
from .protocol import HiddenResult, LogitsQuery, LogitsResult
from .rows import Row
from .sampler import Sampler

_SPARE_BYTES = 1 << 28


@dataclass
class Pass:
    rows: Sequence[Row]
    logits: mx.array | None
    # Which of `logits` follow the token in a slot of a row.
    logit_indices: dict[tuple[Row, int], int]
    pooler: Pooler
    timer: PassTimer
    # The sampler's queries, each with its row and its number in the row's request.
    queries: list[tuple[Row, int, LogitsQuery]] = field(default_factory=list)
    sampler: Sampler | None = None


def launch(
    engine: Engine,
    limits: Limits,
    caches: CacheManager,
    token_counts: dict[Row, int],
    previous: Pass | None,
) -> Pass:
    """Start the network on so many tokens of each row. The rows have the same exit layer."""
    timer = PassTimer(limits.costs)
    rows, width, profile = list(token_counts), max(token_counts.values()), engine.profile
    padding = limits.padding if profile.paths.batching else 0
    cache, batch = caches.assign_batch_slots(rows, padding // width, limits.pass_cost // 8 // width)
    padded = bucket_size(width, padding // len(batch))
    if max(row.cached_len for row in rows) + padded <= (engine.context_length or mx.inf):
        width = padded

    inputs, logit_indices = {}, {}
    wanted: list[int] = []
    scored: set[int] = set()
    for row in filter(None, batch):
        inputs[row], slots, tokens = row.feed(token_counts[row])
        scored.update(tokens)
        for slot in slots:
            logit_indices[row, slot] = len(wanted)
            wanted.append(row.batch_index * width + slot - inputs[row].cached_len)
    # A free batch index is fed what another is, so that it changes nothing about the pass.
    layout = Layout(
        [inputs[row or rows[0]] for row in batch],
        width,
        limits.slot_step,
        previous.sampler.tokens if previous and previous.sampler else None,
    )
    precise = sorted(scored) if profile.has_float32_head else []
    pooler = Pooler(inputs)
    is_taped = not profile.rewind_limit and any(fed.has_guesses for fed in inputs.values())
    tape = Tape(layout) if is_taped else None
    skip, exit_layer = profile.paths.skip_logits, rows[0].exit_layer
    if not (wanted or exit_layer or pooler.hooks):
        exit_layer = profile.tail.after
    logits = engine.network.forward(
        layout, cache, wanted, skip, precise, pooler.hooks, exit_layer, tape
    )
    mx.async_eval([logits] if wanted else [], pooler.arrays, cache.arrays())
    for row in rows:
        row.keep_undo(tape, inputs[row])
        row.min_rewind_len = max(row.min_rewind_len, cache.min_rewind_len(row.cached_len))
    # MLX keeps freed buffers for reuse, and those of shapes that do not return would pile up.
    if mx.get_cache_memory() > max(_SPARE_BYTES, limits.free_bytes // 32):
        mx.clear_cache()
    # Nothing waits for a pass without logits, so its time would count as the next one's.
    if wanted and (not previous or previous.sampler):
        timer.shape = Shape(len(batch), width, max(layout.starts))
    timer.pause()
    return Pass(rows, logits if wanted else None, logit_indices, pooler, timer)


def sample(current: Pass) -> None:
    """Compute the masks while the network runs, and queue the sampling behind it."""
    current.timer.resume()
    indices = []
    for row in current.rows:
        for slot, number, query in row.take_queries():
            if isinstance(query, LogitsQuery):
                indices.append(current.logit_indices[row, slot])
                current.queries.append((row, number, query))
                if row.may_run_ahead and not row.queries and slot == len(row.tokens) - 1:
                    row.sampled = len(indices) - 1
    logits, current.logits = current.logits, None
    if logits is not None and indices:
        if indices != list(range(len(logits))):
            logits = logits[mx.array(indices)]
        current.sampler = Sampler(logits, [query for _, _, query in current.queries])
    current.timer.pause()


def collect(current: Pass) -> list[tuple[Row, int, LogitsResult | HiddenResult | Exception]]:
    """Wait for the pass. Each result comes with its row, and its number in the row's request."""
    current.timer.resume()
    results = current.sampler.results() if current.sampler else []
    if results:
        current.timer.stop()
    collected = []
    for (row, number, query), result in zip(current.queries, results, strict=True):
        row.sampled = None
        if row.is_ahead and query.sampling and isinstance(result, LogitsResult):
            row.tokens[-1] = result.sampled
        collected.append((row, number, result))
    return [*collected, *current.pooler.results()]

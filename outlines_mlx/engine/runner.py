"""One pass in three parts, none of which waits for the device but the last."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from .device import Limits
from .engine import Engine
from .kv.lanes import Lanes
from .layout import Layout, roundest
from .protocol import LogitsResult
from .rows import Asked, Row
from .sampler import Sample

_SPARE_BYTES = 1 << 28


@dataclass
class Pass:
    rows: Sequence[Row]
    logits: mx.array | None
    # Which of `logits` follow the token in a slot of a row.
    places: dict[tuple[Row, int], int]
    asked: list[tuple[Row, Asked]] = field(default_factory=list)
    sample: Sample | None = None


def launch(
    engine: Engine,
    limits: Limits,
    lanes: Lanes,
    batch: dict[Row, int],
    previous: Pass | None,
) -> Pass:
    """Set the network going on so many tokens of each row."""
    rows, width = list(batch), max(batch.values())
    padding = limits.padding if engine.profile.paths.batching else 0
    cache, seats = lanes.assign_batch_slots(rows, padding // width, limits.pass_cost // 8 // width)
    padded = roundest(width, padding // len(seats))
    if padded > width and max(row.filled for row in rows) + padded <= (
        engine.context_length or mx.inf
    ):
        width = padded

    feeds, places = {}, {}
    wanted: list[int] = []
    named: set[int] = set()
    for row in filter(None, seats):
        feeds[row], slots = row.feed(batch[row])
        for _, (_, read) in itertools.islice(row.reads, len(slots)):
            named.update(read.tokens)
        for slot in slots:
            places[row, slot] = len(wanted)
            wanted.append(row.lane * width + slot - feeds[row].filled)
    # A free lane is fed what another is, so that it changes nothing about the pass.
    layout = Layout(
        [feeds[row or rows[0]] for row in seats],
        width,
        limits.slot_step,
        previous.sample.tokens if previous and previous.sample else None,
    )
    profile = engine.profile
    precise = sorted(named) if profile.has_float32_head else []
    logits = engine.network.forward(layout, cache, wanted, profile.paths.skip_logits, precise)
    mx.async_eval([logits] if wanted else [], cache.arrays())
    for row in rows:
        row.min_rewind_len = max(row.min_rewind_len, cache.min_rewind_len(row.filled))
    # MLX keeps freed buffers for reuse, and those of shapes that do not return would pile up.
    if mx.get_cache_memory() > max(_SPARE_BYTES, limits.free_bytes // 32):
        mx.clear_cache()
    return Pass(rows, logits if wanted else None, places)


def sample(current: Pass) -> None:
    """Compute the masks while the network runs, and queue what the reads ask behind it."""
    indices = []
    for row in current.rows:
        for slot, asked in row.take_reads():
            indices.append(current.places[row, slot])
            current.asked.append((row, asked))
            if row.may_run_ahead and not row.reads and slot == len(row.tokens) - 1:
                row.drawn = len(indices) - 1
    logits, current.logits = current.logits, None
    if logits is not None and indices:
        if indices != list(range(len(logits))):
            logits = logits[mx.array(indices)]
        current.sample = Sample(logits, [read for _, (_, read) in current.asked])


def collect(current: Pass) -> list[tuple[Row, int, LogitsResult | Exception]]:
    """Wait for the pass. Each reading comes with its row, and its index in the row's move."""
    readings = current.sample.readings() if current.sample else []
    answers = []
    for (row, (index, read)), reading in zip(current.asked, readings, strict=True):
        row.drawn = None
        if row.is_ahead and read.draw and isinstance(reading, LogitsResult):
            row.tokens[-1] = reading.drawn
        answers.append((row, index, reading))
    return answers

"""Holding a shared prefix once: which rows attend to one copy of it, and which get their own.

Attending to a prefix apart takes more operations, and only rows with the same prefix can share a
pass. So a few rows get copies, as long as those fit.
"""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from . import budget
from .engine import Engine
from .jobs import Job
from .kv.caches import CacheSlice, SharedPrefix
from .rows import Row

# Up to this many rows, fused attention to copies is the faster on a GPU.
_FEW_ROWS = 8
# A prefix that is held once has to become this many times less useful before it is copied.
_HYSTERESIS = 2


def hold_prefixes(engine: Engine, started: Sequence[Row], running: Sequence[Job]) -> None:
    """Let rows that have just started from a frozen cache attend to a prefix that they share."""
    if not engine.profile.shares_prefixes or not started:
        return
    rows = [row for job in running for row in job.rows if row.cache]
    for prefix in {row.prefix for row in rows}:
        if prefix:
            _attach(prefix, _followers(started, prefix.tokens, prefix.exit_layer))

    by_source = defaultdict(list)
    for row in started:
        by_source[row.cache, row.batch_index].append(row)
    for siblings in by_source.values():
        # The length that spares the most slots.
        siblings.sort(key=lambda row: -row.cached_len)
        _, row = max(enumerate(siblings, 1), key=lambda pair: pair[0] * pair[1].cached_len)
        if row.cached_len > _held(row):
            tokens = row.tokens[: row.cached_len]
            group = _followers(rows, tokens, row.exit_layer)
            if _is_better_apart(engine, group, len(tokens), running):
                _attach(_prefix_of(row), group)


def copy_prefixes(engine: Engine, running: Sequence[Job]) -> None:
    """Give copies to rows that will decode for long, once that is the faster."""
    groups = defaultdict(list)
    for row in (job.row for job in running):
        if row.prefix:
            groups[row.prefix].append(row)
    for prefix, rows in groups.items():
        is_decoding = all(row.is_writing and row.is_prefilled for row in rows)
        if is_decoding and not _is_better_apart(engine, rows, prefix.length, running, True):
            for row in rows:
                row.attend_to(None)


def _followers(rows: Sequence[Row], tokens: list[int], exit_layer: int | None) -> list[Row]:
    """Those of `rows` that have `tokens` cached, and attend to no longer prefix."""
    return [
        row
        for row in rows
        if _held(row) <= len(tokens) <= row.cached_len
        and len(tokens) <= row.trunk_len
        and row.exit_layer == exit_layer
        and row.tokens[: len(tokens)] == tokens
    ]


def _held(row: Row) -> int:
    return row.prefix.length if row.prefix else 0


def _attach(prefix: SharedPrefix, rows: Sequence[Row]) -> None:
    for row in rows:
        row.attend_to(prefix)


def _prefix_of(row: Row) -> SharedPrefix:
    cache = row.cache
    assert cache
    if cache.batch_size > 1 or cache.prefix:
        cache = cache.gather([CacheSlice(cache, row.batch_index, row.cached_len)])
        mx.async_eval(cache.arrays())
    return SharedPrefix(cache, row.tokens[: row.cached_len], row.min_rewind_len, row.exit_layer)


def _is_better_apart(
    engine: Engine, rows: Sequence[Row], length: int, running: Sequence[Job], is_held: bool = False
) -> bool:
    """Whether `rows` should attend to one copy of their first `length` slots."""
    limits, margin = engine.limits, _HYSTERESIS if is_held else 1
    spared = [length if is_held else length - _held(row) for row in rows]
    if len(rows) < 2 and not is_held:
        return False
    is_most = is_held or 2 * sum(spared) >= sum(row.trunk_len for row in rows)
    if is_most and not _copies_fit(engine, running):
        return True
    if margin * len(rows) <= _FEW_ROWS or not engine.network.can_attend_apart:
        return False
    # A row's own slots are read about twice as slowly beside a prefix.
    saved = sum(spared) - length - sum(row.trunk_len - length for row in rows if row.is_writing)
    members = set(rows)
    others = (row for job in running for row in job.rows if row not in members)
    fills_a_pass = sum(max(row.pending, 1) for row in rows) >= 2 * limits.pass_cost
    if not fills_a_pass and any(row.pending or row.is_writing for row in others if not row.leader):
        return margin * saved > limits.pass_cost_in_slots
    return margin * saved > limits.apart_cost_in_slots


def _copies_fit(engine: Engine, running: Sequence[Job]) -> bool:
    running = [job for job in running if not (job.done or job.is_forking)]
    forks = sum(engine.row_bytes(len(row.tokens)) for job in running for row in job.branches)
    return forks <= engine.batch_bytes and budget.fits(
        engine, running, budget.EXPECTED_OUTPUT, as_copies=True
    )

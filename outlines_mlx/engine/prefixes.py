"""Computing a shared beginning once: between calls, between rows, and between branches.

Rows that begin alike follow a leader. It is fed up to where they part, and frozen; they then start
from copies of it, and look for leaders among themselves. So a network that has no trees goes
through a trie of candidates level by level, wherever that is worth a pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from ..tokens.vocabulary import shared_length
from .engine import Engine
from .kv.caches import Pick
from .kv.lanes import Lanes
from .kv.prefix_cache import MIN_SHARED, Prefix
from .layout import overhang
from .rows import Row

# Where a cold prompt that cannot be cut back is saved: what varies tends to be at the end.
_CHECKPOINTS_FROM_END = (512, 128, 32, 8)
_SHORT_ENDING = 64  # tokens
# A beginning of this many tokens is shared even by few rows: more are likely to come.
_LONG_BEGINNING = 32
# A cache goes into the prefix cache as it is, if it holds at most this many tokens too many.
_MOST_EXCESS = 256


class Prefixes:
    def __init__(self, engine: Engine, lanes: Lanes) -> None:
        self._engine = engine
        self._cache = engine.prefix_cache
        self._lanes = lanes
        self._followers: list[Row] = []
        self._branches: set[Row] = set()

    def start(self, rows: Sequence[Row], running: Sequence[Row], is_batch: bool) -> None:
        """Give empty `rows` what the prefix cache, one of them or a running row has for them.

        In a batch only what rows share is saved, as copying every prompt would slow it down.
        """
        is_batch &= len(rows) + len(running) > 1
        for row in running:
            self._save(row)
        found = [self._cache._find(row.tokens[: row.reusable]) for row in rows]
        gains: dict[Prefix | None, list[int]] = defaultdict(list)
        for prefix, usable, _ in found:
            gains[prefix].append(usable)
        for row, (prefix, usable, shared) in zip(rows, found, strict=True):
            self._lanes.free(row)
            if prefix and (not is_batch or self._is_worth_a_pass(gains[prefix])):
                row.start_from(prefix.cache, 0, usable, prefix.min_rewind_len)
            else:
                row.start_from(None, 0, 0, 0)
            if not is_batch:
                self._plan_checkpoints(row, prefix, shared)
        self.share([*(row for row in running if not row.is_prefilled and not row.leader), *rows])

    def fork(self, row: Row, count: int) -> list[Row]:
        """Rows for up to `count` of the branches of `row`, which is frozen."""
        branches = [row.fork_branch() for _ in range(count) if row.branch_reads]
        self._branches.update(branches)
        return branches

    def after_pass(self, rows: Sequence[Row]) -> None:
        """Let followers go on, and save what a later pass would overwrite."""
        if stopped := [row for row in rows if row.filled in row.stops]:
            self._lanes.freeze(stopped)
            for row in stopped:
                row.stops = [stop for stop in row.stops if stop > row.filled]
                # A leader that is alone has been frozen anyway, so keeping it costs nothing.
                if len(stopped) == 1 and row not in self._branches:
                    row.checkpoints.append(row.filled)
                self._save(row)
            self._release(stopped)
        if self._engine.profile.rewind_limit < mx.inf:
            for row in rows:
                self._save(row)

    def retire(self, rows: Sequence[Row]) -> None:
        """Free the lanes of rows that are done. One that can step back is saved only now."""
        for row in rows:
            if row.checkpoints and row.filled <= max(row.checkpoints) + _MOST_EXCESS:
                self._lanes.freeze([row])
            self._save(row)
            self._lanes.free(row)
            row.reads.clear()
            row.cache, row.leader, row.filled = None, None, -1
        self._branches.difference_update(rows)
        self._release([])

    def _release(self, stopped: list[Row]) -> None:
        released = []
        for row in self._followers:
            if row.leader:
                leader, length = row.leader
                if leader in stopped and leader.filled == length:
                    row.start_from(leader.cache, leader.lane, length, leader.min_rewind_len)
                elif 0 <= leader.filled < length:
                    continue
                row.leader = None
                released.append(row)
        self._followers = [row for row in self._followers if row.leader]
        if released:
            self.share([*(row for row in stopped if row.pending), *released])

    def share(self, rows: Sequence[Row]) -> None:
        """In each group of `rows` that begin alike, the others follow the first."""
        order = {row: index for index, row in enumerate(rows)}
        following = []
        for group, length in _groups(rows):
            leader = min(group, key=order.__getitem__)
            if leader.filled < length <= leader.trunk:
                others = (row for row in group if row is not leader)
                following += [
                    (r, leader, length) for r in others if r.filled < length <= r.reusable
                ]
        if self._is_worth_a_pass([length - row.filled for row, _, length in following]):
            for row, leader, length in following:
                self._lanes.freeze([row])
                row.leader = leader, length
                leader.stops.append(length)
                self._followers.append(row)

    def _is_worth_a_pass(self, gains: list[int]) -> bool:
        is_long = max(gains, default=0) >= _LONG_BEGINNING
        return is_long or sum(gains) > self._engine.limits.pass_cost

    def _plan_checkpoints(self, row: Row, prefix: Prefix | None, shared: int) -> None:
        """`shared` is the most that `row` has in common with any prefix, usable or not."""
        reusable, least = row.reusable, row.filled + MIN_SHARED
        if reusable < least or self._engine.row_bytes(least) > self._cache.max_bytes:
            return
        if row.trunk <= self._engine.profile.rewind_limit:
            # A short question after a long, known prefix is not worth another copy of that.
            is_sibling = prefix is not None and row.filled < len(prefix.tokens)
            if not (is_sibling and reusable - row.filled < min(_SHORT_ENDING, reusable // 16)):
                row.checkpoints = [reusable]
            return
        stops = []
        if shared >= least:
            stops = [shared]
        elif row.filled < reusable // 2:
            stops = [reusable - distance for distance in _CHECKPOINTS_FROM_END]
        stops = [stop + overhang(row.tokens, stop) for stop in stops]
        row.stops = [stop for stop in stops if stop >= least and self._fits(stop)]
        # A whole prompt is how the next turn of a chat begins; a scored text is not.
        row.checkpoints = row.stops + [row.trunk] * (len(row.reads) <= MIN_SHARED)

    def _save(self, row: Row) -> None:
        """Put the longest checkpoint that `row` has reached into the prefix cache."""
        reached = [length for length in row.checkpoints if length <= row.filled]
        if not reached or not row.cache:
            return
        row.checkpoints = [length for length in row.checkpoints if length > row.filled]
        length = max(*reached, row.min_rewind_len)
        if MIN_SHARED <= length <= row.trunk and self._fits(length):
            cache = row.cache
            if self._lanes.is_writable(cache) or cache.lanes > 1:
                cache = cache.gather([Pick(cache, row.lane, length)])
                mx.eval(cache.arrays())
            self._cache._store(row.tokens[:length], cache, row.min_rewind_len)

    def _fits(self, length: int) -> bool:
        limit = self._cache.max_bytes
        return limit > 0 and self._engine.row_bytes(length) <= limit


def _groups(rows: Sequence[Row]) -> list[tuple[list[Row], int]]:
    """Groups that begin alike, each with the length that it shares. Those that save most win."""
    ordered = sorted(rows, key=lambda row: row.tokens)
    shared = [
        min(shared_length(before.tokens, row.tokens), before.trunk, row.reusable)
        for before, row in itertools.pairwise(ordered)
    ]
    # For each length, the runs of neighbours that share at least that much.
    runs = []
    for length in set(shared):
        cuts = [0, *(i for i, common in enumerate(shared, 1) if common < length), len(ordered)]
        for first, end in itertools.pairwise(cuts):
            if end - first > 1:
                group = ordered[first:end]
                runs.append((sum(max(0, length - row.filled) for row in group[1:]), length, group))
    taken: set[Row] = set()
    groups = []
    for gain, length, group in sorted(runs, key=lambda run: -run[0]):
        if gain and taken.isdisjoint(group):
            taken.update(group)
            groups.append((group, length))
    return groups

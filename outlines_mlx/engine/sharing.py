"""Computing a shared prefix once: between calls, between rows, and between a row's branches.

Rows with a common prefix follow a leader. It is fed up to where they diverge, and its cache is
frozen; they then start from it, and look for leaders among themselves. So a network
without tree attention goes through a trie of candidates level by level, where that is worth a pass.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import mlx.core as mx

from ..tokens.vocabulary import shared_length
from .engine import Engine
from .holding import hold_prefixes
from .jobs import Job
from .kv.caches import Cache, CacheSlice, SharedPrefix, SlotCache, size_in_bytes
from .kv.manager import CacheManager
from .kv.prefix_cache import MIN_SHARED, Prefix, PrefixCache
from .layout import image_overhang
from .packing import by_exit_layer
from .rows import Row

# Where a cold prompt that cannot rewind is saved: what varies tends to be at the end.
_CHECKPOINTS_FROM_END = (512, 128, 32, 8)
_SHORT_SUFFIX = 64  # tokens
# A prefix of this many tokens is shared even by few rows: more are likely to come.
_LONG_PREFIX = 32
# A cache goes into the prefix cache as it is, if it holds at most this many tokens too many.
# A sliding window is saved with as many to spare, so that it can rewind by them.
_MAX_EXCESS = 256


class PrefixSharing:
    def __init__(self, engine: Engine, caches: CacheManager) -> None:
        self._engine = engine
        self._caches = caches
        self._followers: list[Row] = []
        self._branches: set[Row] = set()

    def start(self, rows: Sequence[Row], running: Sequence[Job], is_batch: bool) -> None:
        """Give `rows` what the prefix cache, one of them or a running row has of their new context.

        In a batch only what rows share is saved, as copying every prompt would slow it down.
        """
        starting = set(rows)
        others = [job.row for job in running if job.row not in starting and not job.done]
        is_batch &= len(rows) + len(others) > 1
        for row in others:
            self.save(row)
        found = [self._prefix_cache(row)._find(row.tokens[: row.reusable]) for row in rows]
        gains: dict[Prefix | None, list[int]] = defaultdict(list)
        for row, (prefix, usable, _) in zip(rows, found, strict=True):
            gains[prefix].append(max(0, usable - row.cached_len))
        hits, in_use = [], {row.prefix for row in others if row.prefix}
        for row, (prefix, usable, shared) in zip(rows, found, strict=True):
            is_useful = usable > row.cached_len
            # One that running rows attend to need not be in the prefix cache, or not whole.
            if held := _longest(in_use, row, max(usable, row.cached_len)):
                self._restart(row, CacheSlice(held.cache, 0, held.length), held.min_rewind_len)
                hits.append(row)
            elif prefix and is_useful and (not is_batch or self._is_worth_a_pass(gains[prefix])):
                self._restart(row, CacheSlice(prefix.cache, 0, usable), prefix.min_rewind_len)
                hits.append(row)
            elif row.cached_len:
                row.start_from(row.cache_slice, row.min_rewind_len)
            else:
                self._restart(row, CacheSlice(), 0)
            if not is_batch:
                self._plan_checkpoints(row, prefix, shared)
        hold_prefixes(self._engine, hits, running)
        self._share([*(row for row in others if not row.is_prefilled and not row.leader), *rows])

    def _restart(self, row: Row, source: CacheSlice, min_rewind_len: int) -> None:
        self._caches.free(row)
        row.start_from(source, min_rewind_len)

    def queue_branches(self, running: Sequence[Job], max_rows: int) -> None:
        """Give each job its next branches: as nodes of a tree, or else as forks of its row."""
        engine = self._engine
        jobs = [job for job in running if job.row.branch_queries and not job.row.leader]
        if engine.profile.paths.tree:
            for row in (job.row for job in jobs):
                if len(row.tokens) == row.trunk_len or not row.pending:
                    row.grow_tree()
            return
        jobs = [job for job in jobs if not job.row.pending and not job.branches]
        trunks = defaultdict(list)
        for job in jobs:
            trunks[job.row.cache].append(job.row)
        for rows in trunks.values():
            self._caches.freeze(rows)
        for job in jobs:
            longest = max(query.at for query in job.forward.queries)
            if engine.profile.shares_prefixes and 2 * job.row.trunk_len >= longest:
                longest -= job.row.trunk_len
            room = engine.batch_bytes // max(1, engine.row_bytes(longest))
            count = max(1, min(room, max_rows) // len(running))
            job.branches = [job.row.fork_branch() for _ in range(count) if job.row.branch_queries]
            self._branches.update(job.branches)
        forks = [row for job in jobs for row in job.branches]
        hold_prefixes(engine, forks, running)
        self._share(forks)

    def after_pass(self, rows: Sequence[Row], running: Sequence[Job]) -> None:
        """Let followers go on, and save what a later pass would overwrite."""
        if stopped := [row for row in rows if row.cached_len in row.stops]:
            self._caches.freeze(stopped)
            for row in stopped:
                row.stops = [stop for stop in row.stops if stop > row.cached_len]
                # A leader that is alone has been frozen anyway, so keeping it costs nothing.
                is_cheap = len(stopped) == 1 or row.cached_len - row.started_at >= _LONG_PREFIX
                if is_cheap and row not in self._branches and _adds_much(row, row.cached_len):
                    row.checkpoints.append(row.cached_len)
                self.save(row)
            self._release(stopped, running)
        if self._engine.profile.rewind_limit < mx.inf:
            for row in rows:
                self.save(row)

    def retire(self, rows: Sequence[Row]) -> None:
        """Free the caches of rows that are done. One that can rewind is saved only now."""
        for row in rows:
            if row.checkpoints and row.cached_len <= max(row.checkpoints) + _MAX_EXCESS:
                self._caches.freeze([row])
            self.save(row)
            self._caches.free(row)
            row.queries.clear()
            row.cache, row.prefix, row.leader, row.cached_len = None, None, None, -1
        self._branches.difference_update(rows)
        self._release([], [])

    def _release(self, stopped: list[Row], running: Sequence[Job]) -> None:
        released, started = [], []
        for row in self._followers:
            if row.leader:
                leader, length = row.leader
                if leader in stopped and leader.cached_len == length:
                    self._restart(row, leader.cache_slice, leader.min_rewind_len)
                    started.append(row)
                elif 0 <= leader.cached_len < length:
                    continue
                row.leader = None
                row.attend_to(row.prefix)
                released.append(row)
        self._followers = [row for row in self._followers if row.leader]
        hold_prefixes(self._engine, started, running)
        if released:
            self._share([*(row for row in stopped if row.pending), *released])

    def _share(self, rows: Sequence[Row]) -> None:
        """In each group of `rows` with a common prefix, the others follow the first."""
        order = {row: index for index, row in enumerate(rows)}
        following = []
        for group, length in itertools.chain(*map(_groups, by_exit_layer(rows))):
            leader = min(group, key=order.__getitem__)
            if leader.cached_len < length <= leader.trunk_len:
                others = (row for row in group if row is not leader)
                following += [
                    (r, leader, length) for r in others if r.cached_len < length <= r.reusable
                ]
        if self._is_worth_a_pass([length - row.cached_len for row, _, length in following]):
            for row, leader, length in following:
                row.leader = leader, length
                if self._engine.profile.shares_prefixes:
                    row.borrowed = length  # Until then, it needs no memory at all.
                leader.stops.append(length)
                self._followers.append(row)

    def _is_worth_a_pass(self, gains: list[int]) -> bool:
        is_long = max(gains, default=0) >= _LONG_PREFIX
        return is_long or sum(gains) > self._engine.limits.pass_cost

    def _plan_checkpoints(self, row: Row, prefix: Prefix | None, shared: int) -> None:
        """`shared` is the most that `row` has in common with any prefix, usable or not."""
        reusable, least = row.reusable, row.cached_len + MIN_SHARED
        fitting = self._fitting(row, reusable)
        if fitting < least:
            return
        if row.trunk_len <= self._engine.profile.rewind_limit:
            is_sibling = prefix is not None and row.cached_len < len(prefix.tokens)
            if not is_sibling or _adds_much(row, fitting):
                row.checkpoints = [fitting]
            return
        if row.pool_start is not None:  # What is pooled varies, and what comes before it does not.
            row.stops, row.checkpoints = [fitting], [fitting]
            return
        stops = []
        if shared >= least:
            stops = [shared]
        elif row.cached_len < reusable // 2:
            stops = [reusable - distance for distance in _CHECKPOINTS_FROM_END]
        stops = [min(stop, fitting) for stop in stops]
        stops = [stop + image_overhang(row.tokens, stop) for stop in stops]
        row.stops = sorted({stop for stop in stops if least <= stop <= fitting})
        # With room for just one, the whole prompt would push out the part that others share.
        has_room = 2 * self._saved_bytes(row.trunk_len) <= self._prefix_cache(row).max_bytes
        if not has_room:
            del row.stops[:-1]
        row.checkpoints = list(row.stops)
        # A whole prompt is how the next turn of a chat begins; a scored text is not.
        if has_room and len(row.queries) <= MIN_SHARED:
            row.checkpoints.append(row.trunk_len)

    def save(self, row: Row) -> None:
        """Put the longest checkpoint that `row` has reached into the prefix cache, or what fits."""
        reached = [length for length in row.checkpoints if length <= row.cached_len]
        if not reached or not row.cache:
            return
        row.checkpoints = [length for length in row.checkpoints if length > row.cached_len]
        length = self._fitting(row, max(*reached, row.min_rewind_len))
        if row.prefix and not _adds_much(row, length):
            return
        if max(MIN_SHARED, row.min_rewind_len) <= length <= row.trunk_len:
            cache = self._frozen_alone(row, row.cache, length)
            floor = max(row.min_rewind_len, cache.min_rewind_len(length))
            self._prefix_cache(row)._store(row.tokens[:length], cache, floor)

    def _frozen_alone(self, row: Row, cache: Cache, length: int) -> Cache:
        """The row's own cache if that will do, or else a copy of its first `length` slots."""
        is_alone = not (self._caches.is_writable(cache) or cache.batch_size > 1 or cache.prefix)
        most = min(self._prefix_cache(row).max_bytes, self._saved_bytes(length + 2 * _MAX_EXCESS))
        if is_alone and (not isinstance(cache, SlotCache) or size_in_bytes(cache) <= most):
            return cache
        cache = cache.gather([CacheSlice(cache, row.batch_index, length)])
        if isinstance(cache, SlotCache):
            cache.trim_windows(length - _MAX_EXCESS)
        mx.eval(cache.arrays())
        return cache

    def _prefix_cache(self, row: Row) -> PrefixCache:
        return self._engine.prefix_cache._for_exit_layer(row.exit_layer)

    def _saved_bytes(self, length: int) -> int:
        return max(1, self._engine.profile.row_size.at(length, _MAX_EXCESS))

    def _fitting(self, row: Row, length: int) -> int:
        """How many of the first `length` tokens the prefix cache has room for."""
        limit = self._prefix_cache(row).max_bytes
        return bisect.bisect_right(range(1, length + 1), limit, key=self._saved_bytes)


def _adds_much(row: Row, length: int) -> bool:
    """A few tokens after a long, known prefix are not worth another copy of that."""
    return length - row.started_at >= min(_SHORT_SUFFIX, length // 16)


def _longest(prefixes: Iterable[SharedPrefix], row: Row, known: int) -> SharedPrefix | None:
    """Of those that give `row` more than the `known` tokens that it can have anyway."""
    usable = [
        prefix
        for prefix in prefixes
        if known < prefix.length <= row.reusable
        and prefix.exit_layer == row.exit_layer
        and row.tokens[: prefix.length] == prefix.tokens
    ]
    return max(usable, key=lambda prefix: prefix.length, default=None)


def _groups(rows: Sequence[Row]) -> list[tuple[list[Row], int]]:
    """Groups with a common prefix, each with its length. Those that save most win."""
    ordered = sorted(rows, key=lambda row: row.tokens)
    shared = [
        min(shared_length(before.tokens, row.tokens), before.trunk_len, row.reusable)
        for before, row in itertools.pairwise(ordered)
    ]
    # For each length, the runs of neighbours that share at least that much.
    runs = []
    for length in set(shared):
        cuts = [0, *(i for i, common in enumerate(shared, 1) if common < length), len(ordered)]
        for first, end in itertools.pairwise(cuts):
            if end - first > 1:
                group = ordered[first:end]
                runs.append(
                    (sum(max(0, length - row.cached_len) for row in group[1:]), length, group)
                )
    taken: set[Row] = set()
    groups = []
    for gain, length, group in sorted(runs, key=lambda run: -run[0]):
        if gain and taken.isdisjoint(group):
            taken.update(group)
            groups.append((group, length))
    return groups

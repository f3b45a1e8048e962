"""Which row is at which batch index of which cache.

A pass runs over the first batch indices of one cache, and writes to them in place. A row that
leaves frees its index, and one that joins is copied into a free one, so the others stay where they
are. A cache that is not listed here is frozen: any number of rows may start from a copy of it.
"""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from ..layout import bucket_size
from ..rows import Row
from .caches import Cache, SharedPrefix, SlotCache


class CacheManager:
    def __init__(self, empty: Cache) -> None:
        self._empty = empty
        self._batches: dict[Cache, list[Row | None]] = {}

    def is_writable(self, cache: Cache | None) -> bool:
        return cache in self._batches

    def assign_batch_slots(
        self, rows: Sequence[Row], padding: int, idle: int
    ) -> tuple[Cache, list[Row | None]]:
        """One cache whose first batch indices hold `rows`, and the row at each of them.

        Up to `padding` free ones are added for a round size, or `idle` if they are there anyway.
        The rows attend to the same prefix, or to none.
        """
        room, prefix = max(row.room for row in rows), rows[0].prefix
        current = Counter(row.cache for row in rows if row.cache in self._batches)
        alike = (cache for cache in current if cache.prefix is prefix)
        target = max(alike, key=current.__getitem__, default=None)
        count = bucket_size(len(rows), max(padding, idle))
        if target is None or not self._move_in(target, rows, count, room):
            count = bucket_size(len(rows), padding)
            # A batch that has outgrown its cache is likely to grow further.
            is_growing = target is not None and target.batch_size < len(rows)
            batch_size = max(count, bucket_size(len(rows), len(rows) // 4) if is_growing else 0)
            target = self._gather(rows, batch_size, room, prefix)
        for left in current.keys() - {target}:
            self._shrink(left)
        return target, self._batches[target][:count]

    def free(self, row: Row) -> None:
        if row.cache in self._batches:
            batch = self._batches[row.cache]
            batch[row.batch_index] = None
            if not any(batch):
                del self._batches[row.cache]

    def freeze(self, rows: Sequence[Row]) -> None:
        """Put `rows`, which share a cache, in one that stays as it is. Alone, they need no copy."""
        if (cache := rows[0].cache) not in self._batches:
            return
        if len(self._rows_in(cache)) > len(rows) or cache.batch_size > 2 * len(rows):
            cache = self._gather(rows, len(rows), 0, cache.prefix)
            # While a copy is still to be made, the rows left behind cannot be written in place.
            mx.eval(cache.arrays())
        del self._batches[cache]

    def step_back(self, row: Row) -> None:
        """If `row` has just taken guesses back, bring its recurrent state to where it now ends."""
        if not 0 < row.cached_len < row.min_rewind_len:
            return
        cache = (
            row.cache
            if self.is_writable(row.cache)
            else self._gather([row], 1, row.room, row.prefix)
        )
        assert isinstance(cache, SlotCache)
        tape, batch_index, first = row.undos[-1]
        cache.put_states([row.batch_index], tape.states(batch_index, row.cached_len - first))
        row.min_rewind_len = row.cached_len

    def _move_in(self, target: Cache, rows: Sequence[Row], count: int, room: int) -> bool:
        """Bring `rows` into the first `count` indices of `target`, unless a new cache is better."""
        if not isinstance(target, SlotCache):
            return True
        if not len(rows) <= target.batch_size <= 2 * count or target.slots > 2 * room + 512:
            return False
        wanted = set(rows)
        others = [row for row in self._rows_in(target) if row not in wanted]
        movers = [row for row in rows if row.cache is not target or row.batch_index >= count]
        if len(others) + len(movers) > len(rows):
            return False
        if others:
            self.freeze(others)
        if movers:
            movers = _by_cache(movers)
            arriving = self._empty.gather([row.cache_slice for row in movers], 0, target.prefix)
            assert isinstance(arriving, SlotCache)
            if not target.can_take(arriving):
                return False
            mx.eval(arriving.arrays())  # As in `freeze`.
            batch = self._batches[target]
            indices = [index for index, row in enumerate(batch) if row is None][: len(movers)]
            target.put(indices, arriving)
            for index, row in zip(indices, movers, strict=True):
                batch[index] = row
                self.free(row)
                row.cache, row.batch_index = target, index
        return True

    def _gather(
        self, rows: Sequence[Row], batch_size: int, room: int, prefix: SharedPrefix | None
    ) -> Cache:
        rows, spare = _by_cache(rows), batch_size - len(rows)
        slices = [row.cache_slice for row in rows]
        cache = self._empty.gather(slices + slices[-1:] * spare, room, prefix)
        for index, row in enumerate(rows):
            self.free(row)
            row.cache, row.batch_index = cache, index
        self._batches[cache] = [*rows, *[None] * spare]
        return cache

    def _shrink(self, cache: Cache) -> None:
        """A few rows that stay behind must not keep a whole batch's memory alive."""
        if (rows := self._rows_in(cache)) and 2 * len(rows) < cache.batch_size:
            room = max(row.room for row in rows)
            mx.async_eval(self._gather(rows, len(rows), room, cache.prefix).arrays())

    def _rows_in(self, cache: Cache) -> list[Row]:
        return [row for row in self._batches.get(cache, ()) if row]


def _by_cache(rows: Sequence[Row]) -> list[Row]:
    """Rows of one cache side by side, so that one operation copies them."""
    order = {cache: index for index, cache in enumerate(dict.fromkeys(row.cache for row in rows))}
    return sorted(rows, key=lambda row: order[row.cache])

"""Which row has which lane of which cache.

A pass runs over the first lanes of one cache, and writes to them in place. A row that leaves frees
its lane, and one that joins is copied into a free lane, so the others stay where they are. A cache
that is not listed here is frozen: any number of rows may start from it, each with a copy.
"""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from ..layout import roundest
from ..rows import Row
from .caches import Cache, SlotCache


class Lanes:
    def __init__(self, empty: Cache) -> None:
        self._empty = empty
        self._seats: dict[Cache, list[Row | None]] = {}

    def is_writable(self, cache: Cache | None) -> bool:
        return cache in self._seats

    def assign_batch_slots(
        self, rows: Sequence[Row], padding: int, idle: int
    ) -> tuple[Cache, list[Row | None]]:
        """One cache whose first lanes hold `rows`, and those lanes.

        Up to `padding` free lanes are added for a round number, or `idle` if they are there anyway.
        """
        room = max(row.room for row in rows)
        homes = Counter(row.cache for row in rows if row.cache in self._seats)
        home = max(homes, key=homes.__getitem__, default=None)
        count = roundest(len(rows), max(padding, idle))
        if home is None or not self._move_in(home, rows, count, room):
            count = roundest(len(rows), padding)
            # A batch that has outgrown its cache is likely to grow further.
            is_growing = home is not None and home.lanes < len(rows)
            lanes = max(count, roundest(len(rows), len(rows) // 4) if is_growing else 0)
            home = self._gather(rows, lanes, room)
        for left in homes.keys() - {home}:
            self._shrink(left)
        return home, self._seats[home][:count]

    def free(self, row: Row) -> None:
        if row.cache in self._seats:
            seats = self._seats[row.cache]
            seats[row.lane] = None
            if not any(seats):
                del self._seats[row.cache]

    def freeze(self, rows: Sequence[Row]) -> None:
        """Put `rows`, which share a cache, in one that stays as it is. Alone, they need no copy."""
        if (cache := rows[0].cache) not in self._seats:
            return
        if len(self._rows_in(cache)) > len(rows) or cache.lanes > 2 * len(rows):
            cache = self._gather(rows, len(rows))
            # While a copy is still to be made, the lanes left behind cannot be written in place.
            mx.eval(cache.arrays())
        del self._seats[cache]

    def _move_in(self, home: Cache, rows: Sequence[Row], count: int, room: int) -> bool:
        """Bring `rows` into the first `count` lanes of `home`, unless a new cache is better."""
        if not isinstance(home, SlotCache):
            return True
        if not len(rows) <= home.lanes <= 2 * count or home.slots > 2 * room + 512:
            return False
        wanted = set(rows)
        others = [row for row in self._rows_in(home) if row not in wanted]
        movers = [row for row in rows if row.cache is not home or row.lane >= count]
        if len(others) + len(movers) > len(rows):
            return False
        if others:
            self.freeze(others)
        if movers:
            movers = _by_cache(movers)
            arriving = home.gather([row.pick for row in movers])
            if not home.can_take(arriving):
                return False
            mx.eval(arriving.arrays())  # As in `freeze`.
            seats = self._seats[home]
            lanes = [lane for lane, row in enumerate(seats) if row is None][: len(movers)]
            home.put(lanes, arriving)
            for lane, row in zip(lanes, movers, strict=True):
                seats[lane] = row
                self.free(row)
                row.cache, row.lane = home, lane
        return True

    def _gather(self, rows: Sequence[Row], lanes: int, room: int = 0) -> Cache:
        rows = _by_cache(rows)
        picks = [row.pick for row in rows]
        cache = self._empty.gather(picks + picks[-1:] * (lanes - len(rows)), room)
        for lane, row in enumerate(rows):
            self.free(row)
            row.cache, row.lane = cache, lane
        self._seats[cache] = [*rows, *[None] * (lanes - len(rows))]
        return cache

    def _shrink(self, cache: Cache) -> None:
        """A few rows that stay behind must not keep a whole batch's memory alive."""
        if (rows := self._rows_in(cache)) and 2 * len(rows) < cache.lanes:
            mx.async_eval(self._gather(rows, len(rows), max(row.room for row in rows)).arrays())

    def _rows_in(self, cache: Cache) -> list[Row]:
        return [row for row in self._seats.get(cache, ()) if row]


def _by_cache(rows: Sequence[Row]) -> list[Row]:
    """Rows of one cache side by side, so that one operation copies them."""
    order = {cache: index for index, cache in enumerate(dict.fromkeys(row.cache for row in rows))}
    return sorted(rows, key=lambda row: order[row.cache])

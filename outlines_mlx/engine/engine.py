"""One network with all that its loops share, and the pass that moves rows forward."""

import threading
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .. import host
from ..text.joining import shared_length
from .caches import Cache
from .layout import Layout
from .moves import Reading
from .network import Network
from .prefix_cache import MIN_SHARED, PrefixCache
from .readout import Readout
from .rows import Row
from .selfcheck import examine

_GIB = 1 << 30
# MLX keeps freed buffers for reuse, and passes of ever-changing shapes would pile them up.
_MOST_SPARE_BYTES = _GIB // 4
# Where a cold prompt that cannot be cut back is saved: what varies tends to be at the end.
_CHECKPOINTS_FROM_END = (512, 128, 32, 8)
_SHORT_ENDING = 64  # tokens


class Engine:
    """Loops on any thread take turns under `lock`. Nothing lazy outlives a turn."""

    def __init__(self, module: Any, vocabulary_size: int, context_length: int | None) -> None:
        mx.eval(module.state)  # Rotary tables are lazy, and so tied to the loading thread.
        self.lock = threading.RLock()
        self.network = Network(module)
        self.profile = examine(self.network, vocabulary_size)
        self.readout = Readout(self.profile.logit_width)
        self.context_length = context_length
        self.prefix_cache = PrefixCache(min(_GIB, host.physical_memory() // 16), self.lock)
        self.batch_bytes = min(4 * _GIB, host.physical_memory() // 8)
        self.max_batch_size = 32

    def row_bytes(self, length: int) -> int:
        return self.profile.row_bytes + self.profile.token_bytes * length

    def start_row(self, row: Row) -> int:
        """Fill an empty row from the prefix cache, and plan what it gives back. Returns the hit."""
        reusable = row.reusable
        prefix, row.filled, shared = self.prefix_cache._find(row.tokens[:reusable])
        row.cache, row.index, row.floor = None, 0, 0
        if prefix:
            row.cache, row.floor = prefix.cache, prefix.floor
        if self.prefix_cache.max_bytes and reusable >= row.filled + MIN_SHARED:
            if row.trunk <= self.profile.rewind_limit:
                # A short question after a long, known prefix is not worth another copy of that.
                is_sibling = prefix is not None and row.filled < len(prefix.tokens)
                if not (is_sibling and reusable - row.filled < min(_SHORT_ENDING, reusable // 16)):
                    self.save_at(row, reusable)
            elif shared >= row.filled + MIN_SHARED:
                self.save_at(row, shared, stop=True)
            elif row.filled < reusable // 2:
                for distance in _CHECKPOINTS_FROM_END:
                    if reusable - distance >= row.filled + MIN_SHARED:
                        self.save_at(row, reusable - distance, stop=True)
            # A whole prompt is how the next turn of a chat begins; a scored text is not.
            if row.trunk > self.profile.rewind_limit and len(row.reads) <= MIN_SHARED:
                self.save_at(row, row.trunk)
        return row.filled

    def save_at(self, row: Row, length: int, stop: bool = False) -> None:
        if self.row_bytes(length) <= self.prefix_cache.max_bytes:
            row.checkpoints.append(length)
            if stop:
                row.stops.append(length)

    def find_leader(self, row: Row, others: Sequence[Row]) -> tuple[Row, int] | None:
        """A row that is about to compute much of what `row` needs, and how much."""
        found, needed = None, row.filled + MIN_SHARED
        wanted = row.tokens[: row.reusable]
        for other in others:
            shared = shared_length(wanted, other.tokens[: other.trunk])
            fits = self.row_bytes(shared) <= self.prefix_cache.max_bytes
            if shared >= needed and other.filled < shared and fits:
                found, needed = (other, shared), shared + MIN_SHARED
        return found if self.prefix_cache.max_bytes else None

    def run(
        self, batch: Sequence[tuple[Row, int]], cache: Cache
    ) -> list[tuple[Row, int, Reading | Exception]]:
        """Feed each row of `cache` its next tokens. Returns the answers that this yields."""
        layout = Layout([row.lane(count) for row, count in batch])
        wanted, asked = [], []
        for index, (row, count) in enumerate(batch):
            for place, question in row.take_reads(count):
                wanted.append(index * layout.width + place)
                asked.append((row, *question))
        logits = self.network.forward(layout, cache, wanted, self.profile.paths.skip_logits)
        readings = self.readout.read(logits, [read for *_, read in asked]) if asked else []
        mx.eval(cache.arrays())
        if mx.get_cache_memory() > _MOST_SPARE_BYTES:
            mx.clear_cache()

        for row, count in batch:
            row.filled += count
            row.floor = max(row.floor, cache.floor(row.filled))
            self._save(row, cache)
        return [(row, i, reading) for (row, i, _), reading in zip(asked, readings, strict=True)]

    def _save(self, row: Row, cache: Cache) -> None:
        reached = [length for length in row.checkpoints if length <= row.filled]
        row.checkpoints = [length for length in row.checkpoints if length > row.filled]
        if reached and (length := max(*reached, row.floor)) <= row.trunk:
            snapshot = self.profile.empty_cache.gather([(cache, row.index, length)])
            mx.eval(snapshot.arrays())
            self.prefix_cache._store(row.tokens[:length], snapshot, row.floor)

"""Reading pooled hidden states instead of logits.

These passes end at the last layer that is read, so their caches are of no use to the scheduler's
rows, and they have a short loop of their own: a beginning that all texts share, each text, and then
each of some endings.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from . import device, packing
from .engine import Engine
from .kv.caches import Cache, Pick
from .layout import Layout, RowInput, overhang
from .protocol import Progress


class Tap(NamedTuple):
    """A layer's output: its mean or maximum over the text, or at the last token of an ending."""

    layer: int
    pooling: Literal["mean", "max", "last"]
    ending: tuple[int, ...] = ()


# Vectors of unit length, in float32.
States = dict[Tap, np.ndarray]


class HiddenReader:
    """With `for_scheduler`, every layer runs, and the texts are left in the prefix cache."""

    def __init__(
        self, engine: Engine, start: list[int], taps: Collection[Tap], for_scheduler: bool = False
    ) -> None:
        self._engine, self._start, self._for_scheduler = engine, start, for_scheduler
        self._taps: dict[tuple[int, ...], list[Tap]] = {(): []}
        for tap in taps:
            self._taps.setdefault(tap.ending, []).append(tap)
        self._depth = engine.network.depth if for_scheduler else max(tap.layer for tap in taps)
        self._stem: Cache | None = None

    def read(self, texts: Sequence[list[int]]) -> Iterator[tuple[int, States, Progress]]:
        """Each text's index, states and cost, in no particular order."""
        wired = device.WiredMemory()
        for batch in self._batches(texts):
            progress = Progress()
            pooled = self._read([texts[index] for index in batch], progress)
            for lane, index in enumerate(batch):
                yield index, {tap: rows[lane] for tap, rows in pooled.items()}, progress
        del wired

    def _has_start(self, text: list[int]) -> bool:
        """Not so if the text's first characters have joined a token of the beginning."""
        return text[: len(self._start)] == self._start

    def _batches(self, texts: Sequence[list[int]]) -> Iterator[list[int]]:
        """Rows of like length. One that needs several passes is alone."""
        engine, limits, ending = self._engine, self._engine.limits, max(map(len, self._taps))
        yield from ([i] for i, text in enumerate(texts) if not self._has_start(text))
        alike = [i for i, text in enumerate(texts) if self._has_start(text)]
        for group in packing.split(alike, lambda i: len(texts[i]), limits.pass_cost):
            while group:
                length = len(texts[group[0]])
                width, size = max(length - len(self._start), ending), 1
                is_short = width <= limits.tokens and length + ending <= limits.longest_batched
                if engine.profile.paths.batching and is_short:
                    # Each ending is fed to a copy of the cache.
                    fitting = engine.batch_bytes // 2 // max(1, engine.row_bytes(length + ending))
                    size = max(1, min(engine.max_batch_size, limits.positions // width, fitting))
                yield group[:size]
                group = group[size:]

    def _read(self, texts: list[list[int]], progress: Progress) -> dict[Tap, np.ndarray]:
        empty, skipped = self._engine.profile.empty_cache, 0
        if self._start and self._has_start(texts[0]):
            skipped = len(self._start)
            progress.cached_tokens = skipped if self._stem else 0
            if not self._stem:
                with device.locked():
                    stem = empty.gather([Pick()])
                self._feed(stem, [self._start], [0], [], progress)
                self._stem = stem
        with device.locked():
            pick = Pick(self._stem, 0, skipped) if skipped else Pick()
            cache = empty.gather([pick] * len(texts), max(map(len, texts)))
        pooled = self._feed(cache, texts, [skipped] * len(texts), self._taps[()], progress)

        picks = [Pick(cache, lane, len(text)) for lane, text in enumerate(texts)]
        for ending, taps in itertools.islice(self._taps.items(), 1, None):
            with device.locked():
                copy = empty.gather(picks, max(map(len, texts)) + len(ending))
            asked = [[*text, *ending] for text in texts]
            pooled |= self._feed(copy, asked, [len(text) for text in texts], taps, progress)
        if self._for_scheduler:
            for text, pick in zip(texts, picks, strict=True):
                with device.locked():
                    mx.eval((kept := empty.gather([pick])).arrays())
                    self._engine.prefix_cache._store(text, kept, cache.min_rewind_len(len(text)))
        return pooled

    def _feed(
        self,
        cache: Cache,
        rows: list[list[int]],
        filled: list[int],
        taps: list[Tap],
        progress: Progress,
    ) -> dict[Tap, np.ndarray]:
        """Feed what `rows` have after the `filled` slots of their lanes, and pool over it."""
        engine, step = self._engine, self._engine.limits.tokens
        is_ending = bool(taps and taps[0].ending)
        layers = {tap.layer for tap in taps} | (set() if is_ending else {self._depth})
        pooled: dict[Tap, mx.array] = {}
        while filled[0] < len(rows[0]):  # The first is the longest.
            feeds = [
                RowInput(at, row[at : at + step + overhang(row, at + step)], len(row), (), row)
                for row, at in zip(rows, filled, strict=True)
            ]
            filled = [feed.filled + len(feed.tokens) for feed in feeds]
            with device.locked():
                layout = Layout(feeds, slot_step=engine.limits.slot_step)
                states = engine.network.hidden_states(layout, cache, layers)
                for tap in taps:
                    pooled[tap] = _pool(tap, states[tap.layer], layout.lengths, pooled.get(tap))
                mx.eval(list(pooled.values()), cache.arrays())
            progress.forward_passes += 1
        vectors = {tap: np.array(each) for tap, each in pooled.items()}
        return {tap: unit(each) for tap, each in vectors.items()}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-20)


def _pool(tap: Tap, hidden: mx.array, lengths: list[int], before: mx.array | None) -> mx.array:
    """[B, W, D] -> [B, D]. `before` is what the passes over a long row have given so far."""
    ends = mx.array(lengths)
    if tap.pooling == "last":
        return hidden[mx.arange(len(lengths)), ends - 1].astype(mx.float32)
    is_text = (mx.arange(hidden.shape[1]) < ends[:, None])[..., None]
    hidden = hidden.astype(mx.float32)
    if tap.pooling == "mean":  # A sum will do, as only its direction is kept.
        total = mx.where(is_text, hidden, 0).sum(axis=1)
        return total if before is None else before + total
    # A few tokens have far larger states than the rest, and would be every maximum.
    peak = mx.where(is_text, mx.fast.rms_norm(hidden, None, 1e-12), -mx.inf).max(axis=1)
    return peak if before is None else mx.maximum(before, peak)

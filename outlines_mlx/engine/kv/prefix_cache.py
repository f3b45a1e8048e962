"""The caches of recent prompts, so that a shared prefix is computed once."""

from __future__ import annotations

import math
from dataclasses import dataclass

import mlx.core as mx
from cachetools import LRUCache

from ...options import is_integer
from ...tokens.vocabulary import shared_length
from .. import device
from ..device import LOCK
from .caches import Cache, size_in_bytes

# Fewer tokens than this are cheaper to compute than to fetch.
MIN_SHARED = 8
_COMPANION_SHARE = 4  # A draft model's prefixes may take a quarter as much.
_MAX_ENTRIES = 128
# However short memory is, a budget that was not set by hand shrinks to no less than this share.
_LEAST_SHARE = 0.25


@dataclass(eq=False)
class Prefix:
    """One row holding `tokens`. It can rewind to any length from `min_rewind_len` on."""

    tokens: list[int]
    cache: Cache
    min_rewind_len: int
    nbytes: int


class PrefixCache:
    """Bounded by `max_bytes`; the least recently used prefix goes first. Zero turns it off."""

    def __init__(self, max_bytes: int, ceiling: float = math.inf) -> None:
        """Until `max_bytes` is set, prefixes also go while MLX's memory is above `ceiling`."""
        self._ceiling = ceiling
        self._entries = _lru(max_bytes)
        # What else was computed with the old weights is known by this to be out of date.
        self._times_cleared = 0
        self._failures = device.failures
        self._default_bytes = max_bytes
        self._early_exits: dict[int, PrefixCache] = {}
        self._companion: PrefixCache | None = None

    @property
    def max_bytes(self) -> int:
        return int(self._entries.maxsize)

    @max_bytes.setter
    def max_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 0:
            raise ValueError(f"max_bytes must be an integer of at least 0, not {size!r}")
        with LOCK:
            old, self._entries, self._ceiling = self._entries, _lru(size), math.inf
            while old:
                self._add(old.popitem()[0])
            if self._companion:
                self._companion.max_bytes = size // _COMPANION_SHARE

    @property
    def nbytes(self) -> int:
        with LOCK:
            return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        """Forget every prefix. Needed after the network's weights have been changed in place."""
        with LOCK:
            self._entries.clear()
            self._early_exits.clear()
            self._times_cleared += 1
            if self._companion:
                self._companion.clear()

    def __repr__(self) -> str:
        return f"PrefixCache(nbytes={self.nbytes:,}, max_bytes={self.max_bytes:,})"

    def _make_companion(self) -> PrefixCache:
        """A cache for a draft model, which is sized and cleared with this one."""
        self._companion = PrefixCache(self.max_bytes // _COMPANION_SHARE, self._ceiling)
        return self._companion

    def _for_exit_layer(self, layer: int | None) -> PrefixCache:
        """A pass that exits early fills only some layers, so such prefixes are kept apart.

        They are few: only what precedes the pooled text is kept.
        """
        if layer is None:
            return self
        if layer not in self._early_exits:
            self._early_exits[layer] = PrefixCache(self._default_bytes)
        return self._early_exits[layer]

    def _find(self, tokens: list[int]) -> tuple[Prefix | None, int, int]:
        """The best entry, the tokens that it can supply, and the most that any entry shares."""
        self._clear_after_failure()
        best, usable, longest = None, MIN_SHARED - 1, 0
        for entry in self._entries:
            if entry.tokens[:MIN_SHARED] == tokens[:MIN_SHARED]:
                shared = shared_length(entry.tokens, tokens)
                longest = max(longest, shared)
                if shared > usable and shared >= entry.min_rewind_len:
                    best, usable = entry, shared
        if best is None:
            return None, 0, longest
        return self._entries[best], usable, longest

    def _store(self, tokens: list[int], cache: Cache, min_rewind_len: int) -> None:
        """`cache` has one row, and nothing may write to it any more."""
        self._clear_after_failure()
        self._add(Prefix(tokens, cache, min_rewind_len, size_in_bytes(cache)))
        self._make_room()

    def _make_room(self) -> None:
        """Give way to what else needs memory: a batch, another model, the caller's own arrays."""
        excess = mx.get_active_memory() - self._ceiling
        while excess > 0 and len(self._entries) > 1 and self.nbytes > _LEAST_SHARE * self.max_bytes:
            excess -= self._entries.popitem()[0].nbytes

    def _clear_after_failure(self) -> None:
        if self._failures != device.failures:
            self._failures = device.failures
            self.clear()

    def _add(self, new: Prefix) -> None:
        if max(1, new.nbytes) <= self.max_bytes:
            for old in [old for old in self._entries if _covers(new, old)]:
                del self._entries[old]
            self._entries[new] = new


def _lru(max_bytes: int) -> LRUCache[Prefix, Prefix]:
    """Every entry is compared with each prompt, so a small one counts as a fixed share."""
    return LRUCache(max_bytes, lambda prefix: max(prefix.nbytes, max_bytes // _MAX_ENTRIES))


def _covers(new: Prefix, old: Prefix) -> bool:
    return new.min_rewind_len <= old.min_rewind_len and new.tokens[: len(old.tokens)] == old.tokens

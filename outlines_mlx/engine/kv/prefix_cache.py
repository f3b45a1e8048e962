"""The caches of recent prompts, so that a shared beginning is computed once."""

from __future__ import annotations

from dataclasses import dataclass

from ...options import is_integer
from ...tokens.vocabulary import shared_length
from ..device import LOCK
from .caches import Cache, size_in_bytes

# Fewer tokens than this are cheaper to compute than to fetch.
MIN_SHARED = 8
_MOST_ENTRIES = 64


@dataclass(eq=False)
class Prefix:
    """One row holding `tokens`. It can be cut back to any length from `floor` on."""

    tokens: list[int]
    cache: Cache
    floor: int
    nbytes: int


class PrefixCache:
    """Bounded by `max_bytes`; the least recently used prefix goes first. Zero turns it off."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[Prefix] = []
        # What else was computed with the old weights is known by this to be out of date.
        self._times_cleared = 0

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 0:
            raise ValueError(f"max_bytes must be an integer of at least 0, not {size!r}")
        with LOCK:
            self._max_bytes = size
            self._evict()

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        """Forget every prefix. Needed after the network's weights have been changed in place."""
        with LOCK:
            self._entries = []
            self._times_cleared += 1

    def __repr__(self) -> str:
        return f"PrefixCache(nbytes={self.nbytes:,}, max_bytes={self.max_bytes:,})"

    def _find(self, tokens: list[int]) -> tuple[Prefix | None, int, int]:
        """The best entry, the tokens that it can supply, and the most that any entry shares."""
        best, usable, longest = None, MIN_SHARED - 1, 0
        for entry in self._entries:
            if entry.tokens[:MIN_SHARED] == tokens[:MIN_SHARED]:
                shared = shared_length(entry.tokens, tokens)
                longest = max(longest, shared)
                if shared > usable and shared >= entry.floor:
                    best, usable = entry, shared
        if best is None:
            return None, 0, longest
        self._entries = [entry for entry in self._entries if entry is not best] + [best]
        return best, usable, longest

    def _store(self, tokens: list[int], cache: Cache, floor: int) -> None:
        """`cache` has one lane, and nothing may write to it any more."""
        new = Prefix(tokens, cache, floor, size_in_bytes(cache))
        if new.nbytes <= self._max_bytes:
            self._entries = [old for old in self._entries if not _covers(new, old)] + [new]
            self._evict()

    def _evict(self) -> None:
        while len(self._entries) > _MOST_ENTRIES or self.nbytes > self._max_bytes:
            self._entries = self._entries[1:]
        if not self._max_bytes:
            self._entries = []


def _covers(new: Prefix, old: Prefix) -> bool:
    return new.floor <= old.floor and new.tokens[: len(old.tokens)] == old.tokens

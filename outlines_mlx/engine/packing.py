"""Which rows share a pass, and how many tokens each of them feeds.

Every choice here weighs padding against the fixed cost of one more pass.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from .device import Limits
from .kv.caches import Cache
from .layout import image_overhang
from .rows import Row
from .selfcheck import Profile

_Item = TypeVar("_Item")
# Prefill attends to each slot from many positions, so there a slot of padding costs more.
_PREFILL_ATTENTION = 8


def is_prefill(row: Row, limits: Limits) -> bool:
    """Whether the row has a prompt to feed, or too much else to share a decode pass."""
    return not row.is_prefilled or row.pending > max(16, limits.pass_cost // 8)


def groups(rows: Sequence[Row], limits: Limits) -> list[list[Row]]:
    """The passes that `rows` need. Prefill comes first, so that a batch decodes together."""
    kinds = defaultdict(list)
    for row in rows:
        kinds[row.exit_layer, row.prefix].append(row)
    passes = [group for alike in kinds.values() for group in _groups(alike, limits)]
    return sorted(passes, key=lambda group: not is_prefill(group[0], limits))


def by_exit_layer(rows: Sequence[Row]) -> list[list[Row]]:
    """Only rows that run the same layers can share a pass or a cache."""
    layers = dict.fromkeys(row.exit_layer for row in rows)
    return [[row for row in rows if row.exit_layer == layer] for layer in layers]


def _groups(rows: Sequence[Row], limits: Limits) -> list[list[Row]]:
    alone: list[list[Row]] = []
    prefill: list[Row] = []
    decode: list[Row] = []
    for row in rows:
        if row.pending > limits.tokens or len(row.tokens) > limits.longest_batched:
            alone.append([row])
        else:
            (prefill if is_prefill(row, limits) else decode).append(row)

    together = []
    slots = limits.pass_cost_in_slots
    for alike in split(prefill, lambda row: len(row.tokens), slots / _PREFILL_ATTENTION):
        for group in split(alike, lambda row: row.pending, limits.pass_cost):
            together += _within_limits(group, limits)

    # Rows that decode in one cache stay together: parting them would mean copying.
    longest: dict[Cache | None, int] = {}
    for row in decode:
        longest[row.cache] = max(longest.get(row.cache, 0), len(row.tokens))
    return alone + together + split(decode, lambda row: longest[row.cache], slots)[::-1]


def split(items: Sequence[_Item], size: Callable[[_Item], int], cost: float) -> list[list[_Item]]:
    """Groups of like size, largest first. A cut is made where it saves over `cost` in padding."""
    done, uncut = [], [sorted(items, key=size, reverse=True)] if items else []
    while uncut:
        group = uncut.pop()
        largest = size(group[0])
        savings = [(len(group) - at) * (largest - size(item)) for at, item in enumerate(group)]
        if (best := max(savings)) > cost:
            uncut += group[savings.index(best) :], group[: savings.index(best)]
        else:
            done.append(group)
    return done


def _within_limits(longest_first: list[Row], limits: Limits) -> list[list[Row]]:
    """In as few passes as can feed each row whole."""
    passes: list[list[Row]] = []
    room = queries = 0
    for row in longest_first:
        queries += len(row.queries)
        if not room or queries > limits.queries:
            passes.append([])
            room, queries = limits.positions // row.pending, len(row.queries)
        passes[-1].append(row)
        room -= 1
    return passes


def token_counts(
    rows: Sequence[Row], limits: Limits, profile: Profile, context_length: int | None
) -> dict[Row, int]:
    """How many tokens each of a group feeds."""
    if all(row.pending == 1 for row in rows):
        return dict.fromkeys(rows, 1)
    skip_logits = profile.paths.skip_logits or rows[0].exit_layer is not None
    max_queries = limits.queries
    if sum(len(row.queries) for row in rows) > max_queries or not skip_logits:
        max_queries = max(1, max_queries // len(rows))
    wanted = [_max_tokens(row, max_queries, skip_logits, limits.pass_cost) for row in rows]
    unread = [
        min(count, row.reusable - row.cached_len) for row, count in zip(rows, wanted, strict=True)
    ]
    if min(unread) > 0 and sum(unread) * profile.tail.share > limits.pass_cost:
        wanted = unread  # A pass without queries leaves out the network's tail.

    context = max(row.cached_len for row in rows)
    widest = min(limits.tokens, max(1, limits.positions // len(rows)))
    if not limits.is_fused or rows[0].prefix:
        widest = min(widest, _widest_unfused(limits.scores // len(rows), context))
    for row, count in zip(rows, wanted, strict=True):
        if context_length:  # Padding past it would look up positions that the network lacks.
            widest = min(widest, max(count, context_length - row.cached_len))
        if not skip_logits and row.queries and row.queries[0].slot < row.cached_len + count:
            widest = min(widest, max_queries)

    def tokens_per_second(width: int) -> float:
        useful = sum(min(count, width) for count in wanted)
        return useful / limits.costs.seconds(len(rows), width, context)

    widths = {min(count, widest) for count in wanted}
    width = max(widths) if is_prefill(rows[0], limits) else max({1, *widths}, key=tokens_per_second)
    fed = {row: min(count, width) for row, count in zip(rows, wanted, strict=True)}
    return {row: n + image_overhang(row.tokens, row.cached_len + n) for row, n in fed.items()}


def _widest_unfused(scores: int, context: int) -> int:
    """The largest W for which W * (context + W) is within `scores`."""
    return max(1, (math.isqrt(context**2 + 4 * scores) - context) // 2)


def _max_tokens(row: Row, max_queries: int, skip_logits: bool, pass_cost: int) -> int:
    count = row.pending
    if row.queries:
        unread = row.queries[0].slot - row.cached_len
        if not skip_logits and unread > pass_cost:
            return min(count, unread)  # A pass without queries never runs the output layer.
        for slot, _, _ in itertools.islice(row.queries, max_queries, max_queries + 1):
            count = min(count, max(1, slot - row.cached_len))
    return count

"""Which rows share a pass, and how many tokens each of them feeds.

Every choice here weighs padding against the fixed cost of one more pass.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from .device import Limits
from .kv.caches import Cache
from .layout import overhang
from .rows import Row

_Item = TypeVar("_Item")
# Prefill attends to each slot from many positions, so there a slot of padding costs more.
_PREFILL_ATTENTION = 8


def is_prefill(row: Row, limits: Limits) -> bool:
    """Whether the row has a prompt to feed, or too much else to ride along with decoding."""
    return not row.is_prefilled or row.pending > max(16, limits.pass_cost // 8)


def groups(rows: Sequence[Row], limits: Limits) -> list[list[Row]]:
    """The passes that `rows` need. Prefill comes first, so that a batch decodes together."""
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
    room = reads = 0
    for row in longest_first:
        reads += len(row.reads)
        if not room or reads > limits.reads:
            passes.append([])
            room, reads = limits.positions // row.pending, len(row.reads)
        passes[-1].append(row)
        room -= 1
    return passes


def counts(
    rows: Sequence[Row], limits: Limits, skip_logits: bool, context_length: int | None
) -> list[int]:
    """How many tokens each of a group feeds."""
    if all(row.pending == 1 for row in rows):
        return [1] * len(rows)
    most_reads = limits.reads
    if sum(len(row.reads) for row in rows) > most_reads or not skip_logits:
        most_reads = max(1, most_reads // len(rows))
    wanted = [_most_tokens(row, most_reads, skip_logits, limits.pass_cost) for row in rows]

    widest = min(limits.tokens, max(1, limits.positions // len(rows)))
    for row, count in zip(rows, wanted, strict=True):
        if context_length:  # Padding past it would look up positions that the network lacks.
            widest = min(widest, max(count, context_length - row.filled))
        if not skip_logits and row.reads and row.reads[0][0] < row.filled + count:
            widest = min(widest, most_reads)

    def useful_share(width: int) -> float:
        return sum(min(count, width) for count in wanted) / (limits.pass_cost + len(rows) * width)

    widths = {min(count, widest) for count in wanted}
    width = max(widths) if is_prefill(rows[0], limits) else max(widths, key=useful_share)
    fed = [min(count, width) for count in wanted]
    return [n + overhang(row.tokens, row.filled + n) for row, n in zip(rows, fed, strict=True)]


def _most_tokens(row: Row, most_reads: int, skip_logits: bool, pass_cost: int) -> int:
    count = row.pending
    if row.reads:
        unread = row.reads[0][0] - row.filled
        if not skip_logits and unread > pass_cost:
            return min(count, unread)  # A pass that nobody reads never runs the output layer.
        for slot, _ in itertools.islice(row.reads, most_reads, most_reads + 1):
            count = min(count, max(1, slot - row.filled))
    return count

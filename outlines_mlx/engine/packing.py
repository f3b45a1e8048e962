"""Which rows share the next pass, and how many tokens each of them feeds."""

import itertools
from collections.abc import Sequence

from .rows import Row

# What a pass costs before its first token, in tokens. About this on a CPU, and more on a GPU.
_PASS_COST = 16
_MOST_POSITIONS = 512


def is_long(row: Row) -> bool:
    return row.pending > _PASS_COST


def pack(
    rows: Sequence[Row], most_reads: int, skip_logits: bool, context_length: int | None
) -> list[tuple[Row, int]]:
    """Rows with long feeds go first, in groups of like length. The rest all share a pass."""
    long = sorted(filter(is_long, rows), key=lambda row: -row.pending)
    rows = _alike(long, most_reads) if long else rows[:most_reads]
    reads_each = max(1, most_reads // len(rows))
    counts = [_most_tokens(row, reads_each, skip_logits) for row in rows]

    widest = max(1, _MOST_POSITIONS // len(rows))
    if context_length:
        # Padding past the context would look up positions that the network does not have.
        for row, count in zip(rows, counts, strict=True):
            widest = min(widest, max(count, context_length - row.filled))
    if not skip_logits and any(_reads_within(r, c) for r, c in zip(rows, counts, strict=True)):
        widest = min(widest, reads_each)

    widths = {min(count, widest) for count in counts}
    width = max(widths) if long else max(widths, key=lambda width: _useful_share(counts, width))
    return [(row, min(count, width)) for row, count in zip(rows, counts, strict=True)]


def _useful_share(counts: Sequence[int], width: int) -> float:
    return sum(min(count, width) for count in counts) / (_PASS_COST + len(counts) * width)


def _alike(longest_first: list[Row], most_reads: int) -> list[Row]:
    """The longest row, and as many of the next as are worth padding to it and fit in whole."""
    counts = [row.pending for row in longest_first]
    reads = max(1, *(len(row.reads) for row in longest_first))
    fitting = max(1, min(_MOST_POSITIONS // counts[0], most_reads // reads, len(counts)))
    size = max(range(1, fitting + 1), key=lambda size: _useful_share(counts[:size], counts[0]))
    return longest_first[:size]


def _most_tokens(row: Row, most_reads: int, skip_logits: bool) -> int:
    count = row.pending
    if row.reads:
        unread = row.reads[0][0] - row.filled
        if not skip_logits and unread > _PASS_COST:
            return min(count, unread)  # A pass that nobody reads never runs the output layer.
        for slot, _ in itertools.islice(row.reads, most_reads, most_reads + 1):
            count = min(count, max(1, slot - row.filled))
    return count


def _reads_within(row: Row, count: int) -> bool:
    return bool(row.reads) and row.reads[0][0] < row.filled + count

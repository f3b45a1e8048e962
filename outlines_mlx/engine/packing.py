"""Which rows share the next pass, and how many tokens each of them feeds."""

import itertools
from collections.abc import Sequence

from .rows import Row

# What a pass costs before its first token, in tokens. About this on a CPU, and more on a GPU.
_PASS_COST = 16
_MOST_POSITIONS = 512


def pack(
    rows: Sequence[Row], most_reads: int, skip_logits: bool, context_length: int | None
) -> list[tuple[Row, int]]:
    """Rows with long feeds go first and together, so that short ones are not padded to them."""
    rows = [row for row in rows if row.pending > _PASS_COST] or rows
    rows = rows[:most_reads]
    reads_each = max(1, most_reads // len(rows))
    counts = [_most_tokens(row, reads_each, skip_logits) for row in rows]

    widest = max(1, _MOST_POSITIONS // len(rows))
    if context_length:
        # Padding past the context would look up positions that the network does not have.
        for row, count in zip(rows, counts, strict=True):
            widest = min(widest, max(count, context_length - row.filled))
    if not skip_logits and any(_reads_within(r, c) for r, c in zip(rows, counts, strict=True)):
        widest = min(widest, reads_each)

    def useful_share(width: int) -> float:
        return sum(min(count, width) for count in counts) / (_PASS_COST + len(rows) * width)

    width = max({min(count, widest) for count in counts}, key=useful_share)
    return [(row, min(count, width)) for row, count in zip(rows, counts, strict=True)]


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

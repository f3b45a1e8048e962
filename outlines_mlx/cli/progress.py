"""A bar on a terminal. In a log, which is all that launched ranks have, a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from .failures import say

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def meter(what: str, total: int, done: int = 0, *, shown: bool) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each row."""
    if not shown or done == total:
        yield lambda: None
    elif sys.stderr.isatty():
        # Rows finish a batch at a time, so only the overall mean is a steady rate.
        with tqdm(desc=what, total=total, initial=done, unit="row", smoothing=0, miniters=1) as bar:
            yield bar.update
    else:
        yield _logger(what, total, done)


def _logger(what: str, total: int, done: int) -> Callable[[], None]:
    started = reported = time.monotonic()
    count = done

    def count_one() -> None:
        nonlocal count, reported
        count += 1
        if (now := time.monotonic()) - reported > _SECONDS_BETWEEN_LINES:
            say(tqdm.format_meter(count, total, now - started, 0, what, unit="row", initial=done))
            reported = now

    return count_one

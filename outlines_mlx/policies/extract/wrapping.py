"""Undoing the line breaks inside sentences, which models take for the end of a value."""

import itertools
import re

_LEAST_WORDS = 5
# A line was full if, with the next word, it is at least this share of the next line's length.
_FULL = 0.8


def unwrapped(text: str) -> str:
    """Of the same length, so spans hold for both. Tables and addresses keep their lines."""
    lines = text.split("\n")
    ends = (" " if _runs_on(line, after) else "\n" for line, after in itertools.pairwise(lines))
    return "".join(line + end for line, end in itertools.zip_longest(lines, ends, fillvalue=""))


def _runs_on(line: str, after: str) -> bool:
    words = line.split()
    if len(words) < _LEAST_WORDS or 2 * sum(word.islower() for word in words) <= len(words):
        return False
    is_open = line[-1].isalpha() or line[-1] == ","
    is_prose = after[:1].isalpha() and bool(re.search(r"[.,;](\s|$)", after))
    return is_open and is_prose and len(line) + len(after.split()[0]) >= _FULL * len(after)

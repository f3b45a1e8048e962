"""Finding the values of a JSON output at which the mask overruled the model.

A token's share among the legal ones hides that: once `48213` has reached its maximum, the comma is
certain, though the model was about to write `4821377`. The allowed mass alone does not tell either,
since it is as low where the model only wanted a line break. So each step also reads the probability
of a few groups of tokens, which say what the model meant.
"""

import bisect
import math
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from cachetools import cached

from ...engine.protocol import TokenGroups
from ...results import Completion
from ...results.json_spans import following_mark, is_number, parent_of, spans
from ...tokens.vocabulary import Vocabulary

_GROUPS = {
    "quote": re.compile(rb'[^"\\]*"'),
    "number": re.compile(rb"\s*[-+.\d]"),
    "null": re.compile(rb"[:\s]*null\b"),
    "comma": re.compile(rb"[^\]},]*,"),
    "brace and comma": re.compile(rb"[^\],]*\}\s*,"),
    "bracket": re.compile(rb"[^\],]*\]"),
}
_IN_ANY_GROUP = re.compile(b"|".join(each.pattern for each in _GROUPS.values()))
_IDLE_ZEROS = re.compile(r"(-?\d+(?:\.\d*[1-9])?)\.?0*")


@cached(weakref.WeakKeyDictionary(), lambda vocabulary: vocabulary, condition=threading.Condition())
def token_groups(vocabulary: Vocabulary) -> TokenGroups:
    spellings = vocabulary.spellings
    ids = [token for token in vocabulary.text_tokens if _IN_ANY_GROUP.match(spellings[token])]
    members = [[bool(each.match(spellings[token])) for each in _GROUPS.values()] for token in ids]
    return TokenGroups(np.array(ids, np.uint32), np.array(members, np.float32))


def discounts(
    completion: Completion, masses: Sequence[Sequence[float]], has_quotes: bool
) -> dict[str, float]:
    """By JSON Pointer, the factor by which a value's confidence is lowered.

    `masses` has those of the groups for each token, and then for the end token. A step counts if
    the mask refused most of the model's probability for another value: by the odds against that.
    """
    steps, text = _Steps(completion, masses), completion.text
    refused: defaultdict[str, list[float]] = defaultdict(list)
    containers = {}
    for pointer, start, end in spans(text if completion.truncated else text + " "):
        containers[pointer] = text[start : start + 1]
        if end is None:
            continue
        if text[start] == '"':
            is_label = _is_label(completion, pointer, has_quotes)
            refused[pointer] += steps.of_string(start, end, is_label)
        elif is_number(text[start]):
            refused[pointer] += steps.of_number(start, end)
        elif text[start] in "tf":
            refused[pointer] += steps.of_boolean(start, end)
        elif text[start] == "[":
            refused[pointer] += steps.of_array(start)
        if pointer and containers[parent_of(pointer)] == "[":
            refused[parent_of(pointer)] += steps.of_separator(following_mark(text, end))
    odds = {
        pointer: math.prod(max(0.0, 1 - mass) / mass for mass in each if mass > 0.5)
        for pointer, each in refused.items()
    }
    return {pointer: factor for pointer, factor in odds.items() if factor < 1}


def _is_label(completion: Completion, pointer: str, has_quotes: bool) -> bool:
    """Whether the string was ranked among several, and these are not just the source's spans."""
    ranking = completion._field_rankings.get(pointer, ())
    options = [each.value for each in ranking if each.text.startswith('"')]
    source = completion._source if has_quotes else None
    return any(not source or each not in source for each in options)


class _Steps:
    """Each `of_` method gives, step by step, the refused probability of another value."""

    def __init__(self, completion: Completion, masses: Sequence[Sequence[float]]) -> None:
        self._text, self._tokens, self._masses = completion.text, completion._steps, masses
        self._ends = [token.offset + max(len(token.text), 1) for token in self._tokens]

    def of_string(self, start: int, end: int, is_label: bool) -> Iterator[float]:
        opening, closing = self._at(start), self._at(end - 1)
        inside = range(opening, self._at(end - 2) + 1)
        free = next((step for step in inside if not self._tokens[step].forced), None)
        if free is None:  # A constant.
            return
        yield from (self._refused(step, "null") for step in self._entry(start))
        if not is_label:  # A label is picked among the labels, whatever the model had in mind.
            yield from map(self._illegal, range(max(free, opening + 1), closing))
        if self._tokens[closing].rank != 1:
            yield self._refused(closing, "quote", is_rival=False)

    def of_number(self, start: int, end: int) -> Iterator[float]:
        if "." in (written := self._text[start:end]) and (zeros := _IDLE_ZEROS.fullmatch(written)):
            end = start + zeros.end(1)  # The mask may draw 12.5 out to 12.50, which is the same.
        first, last = self._at(start), self._at(end - 1)
        if all(token.forced for token in self._tokens[first : last + 1]):
            return
        for step in self._entry(start):
            yield max(self._refused(step, "null"), self._refused(step, "number"))
        yield from map(self._illegal, range(first + 1, last + 1))
        if last + 1 < len(self._tokens):
            yield self._refused(last + 1, "number")

    def of_boolean(self, start: int, end: int) -> Iterator[float]:
        if not all(it.forced for it in self._tokens[self._at(start) : self._at(end - 1) + 1]):
            yield from (self._refused(step, "null") for step in self._entry(start))

    def of_array(self, start: int) -> Iterator[float]:
        """The mask may put an item into an array that was to be empty."""
        first = following_mark(self._text, start + 1)
        if self._text[first] != "]":
            for step in {self._at(start), self._at(start + 1)}:
                yield self._refused(step, "bracket")

    def of_separator(self, at: int) -> Iterator[float]:
        """After an item, the mask may end an array that was to go on, or prolong one."""
        if at == len(self._text):
            return
        step = self._at(at)
        before = self._text[self._tokens[step].offset : at]
        if "]" in before:  # What the model wanted there is about the inner array.
            return
        if self._text[at] == ",":
            yield self._refused(step, "bracket")
        else:
            yield self._refused(step, "brace and comma" if "}" in before else "comma")

    def _at(self, character: int) -> int:
        return bisect.bisect_right(self._ends, character)

    def _entry(self, start: int) -> range:
        """A lone space before a value has already ruled out ` -` and ` null`."""
        first = self._at(start)
        has_space = first > 0 and self._tokens[first - 1].text.isspace()
        return range(first - 1 if has_space else first, first + 1)

    def _illegal(self, step: int) -> float:
        return 1 - (self._tokens[step].allowed_mass or 0.0)

    def _refused(self, step: int, group: str, is_rival: bool = True) -> float:
        """The least that can be illegal of the group's mass, or if it is no rival, of the rest."""
        token, mass = self._tokens[step], self._masses[step][list(_GROUPS).index(group)]
        legal = token.allowed_mass or 0.0
        if bool(_GROUPS[group].match(token.bytes)) != is_rival:
            legal -= math.exp(token.logprob or 0.0)
        return (mass if is_rival else 1 - mass) - legal

"""The values of a JSON output, each with the tokens that decided it and one confidence."""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .json_spans import following_mark, is_number, parent_of, spans
from .logspace import log_product
from .ranking import NOT_NULL, Ranking, brief, not_among
from .tokens import Token


@dataclass(frozen=True, repr=False)
class Field:
    """One value of a JSON output, at `span` in its text, with the tokens that decided it."""

    value: Any
    span: tuple[int, int]
    tokens: tuple[Token, ...]
    alternatives: Ranking | None
    # The value's share among the legal ones, and what is left of it where the mask overruled.
    _share: float
    _discount: float = 1.0
    # The token after a string's closing quote, which shows whether the model meant it to close.
    _following: tuple[Token, ...] = ()
    _source: str | None = None

    @property
    def confidence(self) -> float:
        """How sure the model was of this value. Low if the mask cut off what it meant to write.

        That of an array or an object is the product of its members'.
        """
        return self._share * self._discount

    @functools.cached_property
    def source_spans(self) -> tuple[tuple[int, int], ...]:
        """Each `(start, end)` at which a string or a number stands in the source."""
        from .sources import spans_of  # Its library is slow to import.

        return spans_of(self.value, self._source) if self._source else ()

    @property
    def logprob(self) -> float:
        return log_product(token.logprob for token in self.tokens)

    @property
    def constrained_logprob(self) -> float:
        return log_product(token.constrained_logprob for token in self.tokens)

    @property
    def probability(self) -> float:
        """The product of the tokens' shares among the legal tokens."""
        return _probability(self.tokens)

    @property
    def min_probability(self) -> float:
        """The probability of the weakest token, which does not shrink as a value gets longer."""
        return min(token.probability or 0.0 for token in self.tokens)

    @property
    def min_allowed_mass(self) -> float:
        """Low when the model wanted something that the schema forbids, or wanted to go on."""
        return min(token.allowed_mass or 0.0 for token in self.tokens + self._following)

    def __repr__(self) -> str:
        return f"Field({brief(self.value)}, confidence={self.confidence:.3f})"


F = TypeVar("F")


class Fields(dict[str, F]):
    def __missing__(self, pointer: str) -> F:
        raise not_among(pointer, self)


def quote_field(
    value: str, text: str, steps: tuple[Token, ...], source: str | None
) -> Fields[Field]:
    whole = Field(value, (0, len(text)), steps, None, _probability(steps), _source=source)
    return Fields({"": whole})


def json_fields(
    text: str,
    steps: tuple[Token, ...],
    rankings: Mapping[str, Ranking],
    discounts: Mapping[str, float],
    source: str | None,
) -> Fields[Field]:
    """Every finished value, in the order of the document."""
    # A token without text is part of the character at its offset.
    starts = [token.offset for token in steps]
    ends = [token.offset + max(len(token.text), 1) for token in steps]
    fields: dict[str, Field] = {}
    members: defaultdict[str, list[Field]] = defaultdict(list)
    counted: set[int] = set()  # The tokens whose shares some value holds already.
    for pointer, start, end in reversed(spans(text)):  # Members before what holds them.
        if end is None:
            continue
        first = bisect.bisect_right(ends, start)
        # A lone space that the model chose over ` -` or ` null` has decided part of the value.
        if first and steps[first - 1].text.isspace() and not steps[first - 1].forced:
            first -= 1
        stop = bisect.bisect_left(starts, end + is_number(text[start]))
        value, ranking = json.loads(text[start:end], strict=False), rankings.get(pointer)
        if isinstance(value, dict | list) and value:
            share = math.prod(each.confidence for each in members[pointer])
            share *= _share_in(ranking, NOT_NULL) or 1.0
            if isinstance(value, list):  # The model also chose, after each item, whether to go on.
                marks = (following_mark(text, each.span[1]) for each in members[pointer])
                own = {bisect.bisect_right(ends, mark) for mark in marks} - counted
                share *= _probability([steps[index] for index in own])
                counted |= own
        elif (ranked := _share_in(ranking, json.dumps(value))) is not None:
            share = ranked
            counted.update([stop - 1] if is_number(text[start]) else [])
        else:
            share = _probability(steps[first:stop])
            counted.update(range(first, stop))
        # A token that ends at the quote may have been meant to open a quotation in the string.
        is_open = text[start] == '"' and ends[stop - 1] == end
        figures = share, discounts.get(pointer, 1.0), steps[stop : stop + is_open], source
        fields[pointer] = Field(value, (start, end), steps[first:stop], ranking, *figures)
        members[parent_of(pointer)].append(fields[pointer])
    return Fields(reversed(fields.items()))


def _probability(tokens: Sequence[Token]) -> float:
    return math.exp(log_product(token.constrained_logprob for token in tokens))


def _share_in(ranking: Ranking | None, written: str) -> float | None:
    """Values are compared as text, since 1 == True."""
    for each in ranking or ():
        if written == (each.text if each.text == NOT_NULL else json.dumps(json.loads(each.text))):
            return each.probability
    return None

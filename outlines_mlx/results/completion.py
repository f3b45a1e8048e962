"""A generated or scored text, and the fields of one that is JSON."""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import TruncatedError
from . import html
from .calls import ToolCall
from .json_spans import is_number, spans
from .logspace import exp_or_inf
from .ranking import NOT_NULL, Ranking, brief, not_among
from .tokens import Token, Usage
from .truncation import why_cut_short


def _total(logs: Iterable[float | None]) -> float:
    """The sum of the known terms. NaN if there are terms and none is known."""
    terms = list(logs)
    known = [term for term in terms if term is not None]
    return math.fsum(known) if known or not terms else math.nan


@dataclass(frozen=True, repr=False)
class Completion:
    """A generated or scored text with the likelihood of each token.

    `end` is the end token, if the text has one; `stop_string` is the one of `stop_at` that ended
    it instead. `truncated` says that constrained output was cut short and has no `value`.
    If there were tools, `call_probability` is how likely the model was to call any.
    """

    text: str
    tokens: tuple[Token, ...]
    end: Token | None
    finish_reason: Literal["stop", "length"]
    usage: Usage
    reasoning: str | None = None
    stop_string: str | None = None
    truncated: bool = False
    _value: Any = field(default=None, compare=False)
    _is_json: bool = False
    _field_rankings: Mapping[str, Ranking] = field(default_factory=dict, hash=False)
    tool_calls: tuple[ToolCall, ...] = ()
    call_probability: float | None = None
    # The whole text is one quote; and what its values were taken from.
    _is_quote: bool = False
    _source: str | None = None
    # Digests of the model, so that a calibration can refuse the results of another.
    _origin: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def value(self) -> Any:
        """The text parsed as the output type. Raises `TruncatedError` if it was cut short."""
        if self.truncated:
            raise TruncatedError(why_cut_short(self.tokens), self)
        return self._value

    @property
    def logprob(self) -> float:
        return _total(token.logprob for token in self._steps)

    @property
    def constrained_logprob(self) -> float:
        return _total(token.constrained_logprob for token in self._steps)

    @property
    def scored_tokens(self) -> int:
        """How many terms `logprob` has."""
        return sum(token.logprob is not None for token in self._steps)

    @property
    def perplexity(self) -> float:
        """exp of minus the mean log-probability; NaN if no token has one."""
        return exp_or_inf(-self.logprob / self.scored_tokens) if self.scored_tokens else math.nan

    @property
    def _steps(self) -> tuple[Token, ...]:
        return (*self.tokens, self.end) if self.end else self.tokens

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        """Every finished value of a JSON output, by JSON Pointer. Empty for other outputs.

        An output that is one quote is the field "".
        """
        if self._is_quote and not self.truncated:
            whole = Field(self._value, (0, len(self.text)), self._steps, None, (), self._source)
            return _Fields({"": whole})
        if not self._is_json:
            return _Fields()
        # The space ends a number that is the whole document.
        found = spans(self.text if self.truncated else self.text + " ")
        steps = self._steps
        # A token without text is part of the character at its offset.
        starts = [token.offset for token in steps]
        ends = [token.offset + max(len(token.text), 1) for token in steps]
        fields = _Fields()
        for pointer, start, end in found:
            if end is None:
                continue
            source = self.text[start:end]
            first = bisect.bisect_right(ends, start)
            # A lone space that the model chose over ` -` or ` null` has decided part of the value.
            if first and steps[first - 1].text.isspace() and not steps[first - 1].forced:
                first -= 1
            stop = bisect.bisect_left(starts, end + is_number(source))
            # A token that ends at the quote may have been meant to open a quotation in the string.
            is_open = source[0] == '"' and ends[stop - 1] == end
            following = steps[stop : stop + is_open]
            value, ranking = json.loads(source, strict=False), self._field_rankings.get(pointer)
            fields[pointer] = Field(
                value, (start, end), steps[first:stop], ranking, following, self._source
            )
        return fields

    def to_message(self) -> dict[str, Any]:
        """The assistant's message, to go on with the chat. A result names its call's `id`."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.completion.text},
            }
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | (
            {"tool_calls": calls} if calls else {}
        )

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON that `from_dict` reloads without the model."""
        from .storage import to_dict

        return to_dict(self)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Completion:
        """Reload `to_dict()`. `value` comes back as plain JSON data."""
        from .storage import load

        return load(stored, "completion")

    def to_html(self) -> str:
        """A stand-alone page of the tokens, coloured by probability."""
        return html.page(self._repr_html_())

    def _repr_html_(self) -> str:
        return html.completion_view(self)

    def __repr__(self) -> str:
        calls = f"tool_calls={list(self.tool_calls)}, " if self.tool_calls else ""
        return (
            f"Completion({brief(self.text)}, {calls}logprob={self.logprob:.3f}, "
            f"tokens={len(self.tokens)}, finish_reason={self.finish_reason!r})"
        )


@dataclass(frozen=True, repr=False)
class Field:
    """One value of a JSON output, at `span` in its text, with the tokens that decided it."""

    value: Any
    span: tuple[int, int]
    tokens: tuple[Token, ...]
    alternatives: Ranking | None
    # The token after a string's closing quote, which shows whether the model meant it to close.
    _following: tuple[Token, ...] = ()
    _source: str | None = None

    @functools.cached_property
    def source_spans(self) -> tuple[tuple[int, int], ...]:
        """Each `(start, end)` at which a string or a number stands in the source."""
        from .sources import spans_of  # Its library is slow to import.

        return spans_of(self.value, self._source) if self._source else ()

    @property
    def logprob(self) -> float:
        return _total(token.logprob for token in self.tokens)

    @property
    def constrained_logprob(self) -> float:
        return _total(token.constrained_logprob for token in self.tokens)

    @property
    def probability(self) -> float:
        return math.exp(self.constrained_logprob)

    @property
    def confidence(self) -> float:
        """The value's share in `alternatives` if it was ranked whole, and else `probability`."""
        if self.alternatives is None:
            return self.probability
        written = json.dumps(self.value)  # As text, since 1 == True.
        for each in self.alternatives:
            is_it = each.text != NOT_NULL and json.dumps(json.loads(each.text)) == written
            if is_it and each.probability is not None:
                return each.probability
        return self.probability

    @property
    def min_probability(self) -> float:
        """The probability of the weakest token, which does not shrink as a value gets longer."""
        return min(token.probability or 0.0 for token in self.tokens)

    @property
    def min_allowed_mass(self) -> float:
        """Low when the model wanted something that the schema forbids, or wanted to go on."""
        return min(token.allowed_mass or 0.0 for token in self.tokens + self._following)

    def __repr__(self) -> str:
        return f"Field({brief(self.value)}, probability={self.probability:.3f})"


class _Fields(dict[str, Field]):
    def __missing__(self, pointer: str) -> Field:
        raise not_among(pointer, self)

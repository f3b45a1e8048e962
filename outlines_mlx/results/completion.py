"""Completions, their fields, and rankings. They refer to each other, so they share a file."""

from __future__ import annotations

import bisect
import dataclasses
import enum
import functools
import json
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from ..errors import TruncatedError
from . import html
from .json_spans import is_number, spans
from .logspace import exp_or_inf, from_json, to_json
from .tokens import Token, Usage, pack_token, unpack_token

FORMAT_VERSION = 1
# The candidate that stands for all the other values of a field that may be null.
NOT_NULL = "not null"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70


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

    @property
    def value(self) -> Any:
        """The text parsed as the output type. Raises `TruncatedError` if it was cut short."""
        if self.truncated:
            raise TruncatedError(
                f"the output was cut short after {len(self.tokens)} tokens, at "
                f'{self.text[-40:]!r}; raise max_tokens or pass on_limit="close"',
                self,
            )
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
        """Every finished value of a JSON output, by JSON Pointer. Empty for other outputs."""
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
            tokens = steps[first : bisect.bisect_left(starts, end + is_number(source))]
            ranking = self._field_rankings.get(pointer)
            fields[pointer] = Field(json.loads(source, strict=False), (start, end), tokens, ranking)
        return fields

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON that `from_dict` reloads without the model."""
        return {"version": FORMAT_VERSION, "type": "completion", **self._pack()}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Completion:
        """Reload `to_dict()`. `value` comes back as plain JSON data."""
        return _reload(stored, "completion", Completion._unpack)

    def _pack(self) -> dict[str, Any]:
        optional = {
            "end": self.end and pack_token(self.end),
            "reasoning": self.reasoning,
            "stop_string": self.stop_string,
            "truncated": self.truncated or None,
            "json": self._is_json or None,
            "field_rankings": {k: v._pack() for k, v in self._field_rankings.items()} or None,
        }
        return {
            "text": self.text,
            "value": self._plain_value(),
            "logprob": to_json(self.logprob),
            "finish_reason": self.finish_reason,
            "usage": dataclasses.asdict(self.usage),
            "tokens": [pack_token(token) for token in self.tokens],
            **{key: value for key, value in optional.items() if value is not None},
        }

    def _plain_value(self) -> Any:
        if self._is_json and not self.truncated:
            return _plain(json.loads(self.text, strict=False))
        return _plain(self._value)

    @staticmethod
    def _unpack(stored: Mapping[str, Any]) -> Completion:
        tokens, offset = [], 0
        for packed in stored["tokens"]:
            tokens.append(unpack_token(packed, offset))
            offset += len(tokens[-1].text)
        return Completion(
            stored["text"],
            tuple(tokens),
            unpack_token(stored["end"], offset) if "end" in stored else None,
            stored["finish_reason"],
            Usage(**stored["usage"]),
            stored.get("reasoning"),
            stored.get("stop_string"),
            stored.get("truncated", False),
            stored["value"],
            stored.get("json", False),
            {k: Ranking._unpack(v) for k, v in stored.get("field_rankings", {}).items()},
        )

    def to_html(self) -> str:
        """A stand-alone page of the tokens, coloured by probability."""
        return html.page(self._repr_html_())

    def _repr_html_(self) -> str:
        return html.completion_view(self)

    def __repr__(self) -> str:
        return (
            f"Completion({_brief.repr(self.text)}, logprob={self.logprob:.3f}, "
            f"tokens={len(self.tokens)}, finish_reason={self.finish_reason!r})"
        )


@dataclass(frozen=True, repr=False)
class Field:
    """One value of a JSON output, at `span` in its text, with the tokens that decided it."""

    value: Any
    span: tuple[int, int]
    tokens: tuple[Token, ...]
    alternatives: Ranking | None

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
        """Low when the model wanted something that the schema forbids."""
        return min(token.allowed_mass or 0.0 for token in self.tokens)

    def __repr__(self) -> str:
        return f"Field({_brief.repr(self.value)}, probability={self.probability:.3f})"


class _Fields(dict[str, Field]):
    def __missing__(self, pointer: str) -> Field:
        raise _not_among(pointer, self)


@dataclass(frozen=True, repr=False)
class Candidate:
    """One answer in a ranking.

    `score` is what it is ranked by. `probability` is the softmax of the scores of all the
    choices, and `None` when some were never scored.
    """

    value: Any = field(compare=False)
    text: str
    logprob: float
    score: float
    probability: float | None
    completion: Completion

    def __repr__(self) -> str:
        share = "None" if self.probability is None else f"{self.probability:.3f}"
        return (
            f"Candidate({_brief.repr(self.value)}, probability={share}, logprob={self.logprob:.3f})"
        )


@dataclass(frozen=True, repr=False)
class Ranking(Sequence[Candidate]):
    """Candidates, best first.

    `coverage` is the total probability that the model gave the candidates listed. `exact` says
    that the order is proven, not a search's best effort.
    """

    candidates: tuple[Candidate, ...]
    coverage: float
    exact: bool

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def usage(self) -> Usage:
        """The cost of the whole ranking; `completion_tokens` are those of the best candidate."""
        return self.best.completion.usage

    @overload
    def __getitem__(self, index: int | str | enum.Enum) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Candidate, ...]: ...
    def __getitem__(self, index: Any) -> Candidate | tuple[Candidate, ...]:
        """By place; or, with a string, a boolean or an Enum, by a candidate's text or value."""
        if not isinstance(index, str | bool | enum.Enum):
            return self.candidates[index]
        index = getattr(index, "value", index)
        for name in ("text", "value"):
            if found := next((each for each in self if getattr(each, name) == index), None):
                return found
        raise _not_among(index, (each.text for each in self))

    def __len__(self) -> int:
        return len(self.candidates)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON that `from_dict` reloads without the model."""
        return {"version": FORMAT_VERSION, "type": "ranking", **self._pack()}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Ranking:
        """Reload `to_dict()`. Values come back as plain JSON data."""
        return _reload(stored, "ranking", Ranking._unpack)

    def _pack(self) -> dict[str, Any]:
        candidates = [
            {
                "value": each.completion._plain_value(),
                "text": each.text,
                "probability": each.probability,
                "logprob": to_json(each.logprob),
                "score": to_json(each.score),
                "completion": each.completion._pack(),
            }
            for each in self
        ]
        return {"coverage": self.coverage, "exact": self.exact, "candidates": candidates}

    @staticmethod
    def _unpack(stored: Mapping[str, Any]) -> Ranking:
        candidates = tuple(
            Candidate(
                each["value"],
                each["text"],
                from_json(each["logprob"]),
                from_json(each["score"]),
                each["probability"],
                Completion._unpack(each["completion"]),
            )
            for each in stored["candidates"]
        )
        return Ranking(candidates, stored["coverage"], stored["exact"])

    def to_html(self) -> str:
        """A stand-alone page of the candidates as bars."""
        return html.page(self._repr_html_())

    def _repr_html_(self) -> str:
        return html.ranking_view(self)

    def __repr__(self) -> str:
        shown = [
            f"{_brief.repr(each.text)} "
            + (f"{each.score:.2f}" if each.probability is None else f"{each.probability:.1%}")
            for each in self[:5]
        ]
        if len(self) > 5:
            shown.append(f"... {len(self) - 5} more")
        return f"Ranking({', '.join(shown)}; coverage={self.coverage:.3g})"


def from_dict(stored: Mapping[str, Any]) -> Completion | Ranking:
    """Reload the `to_dict()` of either kind of result."""
    kind = stored.get("type") if isinstance(stored, Mapping) else None
    if kind not in ("completion", "ranking"):
        raise ValueError(
            f"not the to_dict() of a result: {_brief.repr(stored)}; "
            'parse text with json.loads first, and of a job\'s row take the "result"'
        )
    return Ranking.from_dict(stored) if kind == "ranking" else Completion.from_dict(stored)


def _not_among(key: str, keys: Iterable[str]) -> KeyError:
    error = KeyError(key)
    error.add_note(f"{key!r} is not among {_brief.repr(list(keys))}")
    return error


def _reload(stored: Any, kind: str, unpack: Any) -> Any:
    if not isinstance(stored, Mapping) or stored.get("type") != kind:
        raise ValueError(f"not the to_dict() of a {kind}: {_brief.repr(stored)}")
    if stored.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"the result has format version {stored.get('version')!r}; "
            f"this release of outlines_mlx reads version {FORMAT_VERSION}"
        )
    try:
        return unpack(stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the stored {kind} is damaged: {error!r}") from error


def _plain(value: Any) -> Any:
    """`value` as strict JSON data. What JSON cannot hold becomes text."""
    if isinstance(value, str):
        return value
    from pydantic_core import to_json as dump  # Slow to import, and most values are text.

    return json.loads(dump(value, inf_nan_mode="strings", serialize_unknown=True))

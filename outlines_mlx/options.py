"""The keyword options of every call: which call takes which, and what values are legal."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

DEFAULT_THINKING_BUDGET = 1024

By = Literal["sum", "token_mean", "byte_mean"]


class _Common(TypedDict, total=False):
    top_logprobs: int
    chat: bool | None


class _Sampling(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    sampler: Callable[[Any], Any] | None
    logits_processors: Sequence[Callable[[Any, Any], Any]] | None


class _Choosing(_Common, _Sampling, total=False):
    thinking: bool | int
    end: bool | None
    by: By
    prior: Any


class CompleteOptions(_Choosing, total=False):
    max_tokens: int | None
    stop_at: str | Sequence[str] | None
    on_limit: Literal["stop", "close"]
    retries: int
    fast_forward: bool
    rank_fields: bool


class RankOptions(_Choosing, total=False):
    k: int | None


class ScoreOptions(_Common, total=False):
    end: bool
    stride: int | None


class SearchOptions(_Common, total=False):
    thinking: bool | int
    max_tokens: int | None
    budget: int


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked options with their defaults. `docs/api.md` says what each means."""

    max_tokens: int = 1024
    stop_at: tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    sampler: Callable[[Any], Any] | None = None
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    top_logprobs: int = 0
    chat: bool | None = None
    thinking: int | None = None
    on_limit: str = "stop"
    retries: int = 8
    fast_forward: bool = True
    rank_fields: bool = False
    end: bool | None = None
    by: By = "sum"
    prior: Any = None
    k: int | None = None
    stride: int | None = None
    budget: int = 1000

    @classmethod
    def parse(cls, given: Mapping[str, Any], accepted: type) -> "Options":
        """Check `given` against one of the TypedDicts above. `None` means the default."""
        known = list(accepted.__annotations__)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"unknown option {name!r} for this call; {hint}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, value in values.items():
            expected, is_legal, convert = _RULES[name]
            if not is_legal(value):
                raise ValueError(f"{name} must be {expected}, not {value!r}")
            values[name] = convert(value)

        truncation = values.keys() & {"top_k", "top_p", "min_p"}
        if "sampler" in values and (clash := truncation | values.keys() & {"temperature", "seed"}):
            raise ValueError(f"sampler makes the pick itself, so it excludes {min(clash)}")
        sampling = values.keys() & _Sampling.__annotations__.keys()
        if accepted is RankOptions and sampling and values.get("thinking") is None:
            hint = "; for the best few, pass k" if "top_k" in sampling else ""
            raise TypeError(f"a ranking draws nothing, so {min(sampling)} needs thinking{hint}")
        if truncation:
            values.setdefault("temperature", 1.0)
        return cls(**values)


_Rule = tuple[str, Callable[[Any], bool], Callable[[Any], Any]]


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _unchanged(value: Any) -> Any:
    return value


def _at_least(least: int) -> _Rule:
    return f"an integer of at least {least}", lambda v: is_integer(v) and v >= least, int


def _one_of(*words: str) -> _Rule:
    return " or ".join(map(repr, words)), lambda v: v in words, str


def _list_of(is_item: Callable[[Any], Any]) -> Callable[[Any], bool]:
    return lambda v: isinstance(v, list | tuple) and all(map(is_item, v))


def _is_stop(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        is_integer(token) and token >= 0 and _is_number(bias) and bias < math.inf
        for token, bias in value.items()
    )


def _is_prior(value: Any) -> bool:
    """A file's name or a misspelt "batch" would pass for a prompt, and skew every score."""
    if isinstance(value, str):
        return value == "batch" or not re.fullmatch(r"(?i)\s*batch\s*|(\S+|[./~].*)\.json", value)
    return isinstance(value, Mapping | list) or hasattr(value, "messages")


_FLAG: _Rule = ("True or False", lambda v: isinstance(v, bool), bool)
_RULES: dict[str, _Rule] = {
    "max_tokens": _at_least(1),
    "stop_at": (
        "a non-empty string or a list of them",
        lambda v: _is_stop(v) or _list_of(_is_stop)(v),
        lambda v: (v,) if isinstance(v, str) else tuple(v),
    ),
    "temperature": ("a number of at least 0", lambda v: _is_number(v) and 0 <= v < math.inf, float),
    "top_k": _at_least(0),
    "top_p": ("above 0 and at most 1", lambda v: _is_number(v) and 0 < v <= 1, float),
    "min_p": ("between 0 and 1", lambda v: _is_number(v) and 0 <= v <= 1, float),
    "seed": ("an integer", is_integer, int),
    "logit_bias": (
        "a mapping from token ids to numbers",
        _is_bias,
        lambda v: {int(token): float(bias) for token, bias in v.items()},
    ),
    "sampler": ("a function, as mlx_lm's make_sampler returns", callable, _unchanged),
    "logits_processors": ("a list of functions", _list_of(callable), tuple),
    "top_logprobs": _at_least(0),
    "chat": _FLAG,
    "thinking": (
        "True, False or a budget of tokens",
        lambda v: isinstance(v, bool) or (is_integer(v) and v >= 0),
        lambda v: DEFAULT_THINKING_BUDGET if v is True else int(v) or None,
    ),
    "on_limit": _one_of("stop", "close"),
    "retries": _at_least(0),
    "fast_forward": _FLAG,
    "rank_fields": _FLAG,
    "end": _FLAG,
    "by": _one_of("sum", "token_mean", "byte_mean"),
    "prior": (
        'a mapping from choices to scores (load a stored one first), a prompt or "batch"',
        _is_prior,
        _unchanged,
    ),
    "k": _at_least(1),
    "stride": _at_least(1),
    "budget": _at_least(1),
}

"""The keyword options of every call.

To add one, declare it in `Options`, and name it in the TypedDict of the calls that take it. The
library then checks it, the command line has a flag for it, and if it is `served`, the server takes
it as a field of a request.
"""

# ruff: noqa: RUF009  # `_option` only wraps `dataclasses.field`.

import dataclasses
import difflib
import enum
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, get_args

DEFAULT_THINKING_BUDGET = 1024
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")

By = Literal["sum", "token_mean", "byte_mean"]
OnLimit = Literal["stop", "close"]
# Both work on MLX arrays, as mlx-lm's do.
Sampler = Callable[[Any], Any]
LogitsProcessor = Callable[[Any, Any], Any]


class _Chat(Protocol):
    """Outlines' `Chat`, which would take seconds to import."""

    @property
    def messages(self) -> Sequence[Mapping[str, object]]: ...


class _Array(Protocol):
    def tolist(self) -> object: ...


# Text, or token ids.
TextLike = str | Sequence[int] | _Array
# Besides those: messages, or the texts and pictures of one message.
PromptLike = TextLike | Sequence[object] | _Chat
# Scores by choice, "batch", or a content-free prompt.
Prior = Mapping[Any, float] | PromptLike | None
# A function, a class with fields, or a dict as OpenAI takes it.
ToolLike = Callable[..., object] | Mapping[str, object]


class PromptOptions(TypedDict, total=False):
    chat: bool | None
    template_kwargs: Mapping[str, object] | None


class _ToolOptions(TypedDict, total=False):
    tools: Sequence[ToolLike] | None
    tool_choice: str | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None


class RenderOptions(PromptOptions, _ToolOptions, total=False):
    thinking: bool | int


class _Common(PromptOptions, total=False):
    top_logprobs: int


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    sampler: Sampler | None
    logits_processors: Sequence[LogitsProcessor] | None


class _Choosing(_Common, SamplingOptions, total=False):
    thinking: bool | int
    end: bool | None
    by: By
    prior: Prior


class _Quoting(TypedDict, total=False):
    source: str | Iterable[str | None] | None  # In a batch, one for each row.


class CompleteOptions(_Choosing, _ToolOptions, _Quoting, total=False):
    max_tokens: int | None
    stop_at: str | Sequence[str] | None
    on_limit: OnLimit
    retries: int
    fast_forward: bool
    rank_fields: bool | None


class RankOptions(_Choosing, total=False):
    k: int | None


class ScoreOptions(_Common, _Quoting, total=False):
    end: bool
    stride: int | None


class SearchOptions(_Common, _Quoting, total=False):
    thinking: bool | int
    max_tokens: int | None
    budget: int


class Rule(NamedTuple):
    """The legal values of an option. One with a `placeholder` can be typed after a flag."""

    expected: str
    is_legal: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    placeholder: str | None = None


class Declaration(NamedTuple):
    default: Any
    rule: Rule
    help: str
    served: bool = False
    # A calibration holds for one value of each option that affects the "odds", and a job for one
    # of each that affects the "output" too, unless it is a `remedy` for rows that failed.
    affects: Literal["odds", "output", "speed"] = "odds"
    remedy: bool = False
    # Whether it is on wherever it applies, so that `True` changes nothing.
    is_on: bool = False


def _option(default: Any, rule: Rule, help: str, **facts: Any) -> Any:
    metadata = {"option": Declaration(default, rule, help, **facts)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_bias(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        is_integer(token) and token >= 0 and _is_number(bias) and bias < math.inf
        for token, bias in value.items()
    )


def _is_prior(value: object) -> bool:
    """A file's name or a misspelt "batch" would pass for a prompt, and skew every score."""
    if isinstance(value, str):
        return value == "batch" or not re.fullmatch(r"(?i)\s*batch\s*|(\S+|[./~].*)\.json", value)
    return isinstance(value, Mapping | list) or hasattr(value, "messages")


def _is_list(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


def at_least(least: int) -> Rule:
    return Rule(f"an integer of at least {least}", lambda v: is_integer(v) and v >= least, int, "N")


def _number(expected: str, is_in_range: Callable[[float], bool]) -> Rule:
    return Rule(expected, lambda v: _is_number(v) and is_in_range(v), float, "X")


def _one_of(literal: object) -> Rule:
    words = get_args(literal)
    return Rule(" or ".join(map(repr, words)), lambda v: v in words, str, "|".join(words))


SWITCH = Rule("True or False", lambda v: isinstance(v, bool))
SHARE = _number("between 0 and 1", lambda v: 0 <= v <= 1)
_POSITIVE_SHARE = _number("above 0 and at most 1", lambda v: 0 < v <= 1)
_NOT_NEGATIVE = _number("a number of at least 0", lambda v: 0 <= v < math.inf)
_POSITIVE = _number("a number above 0", lambda v: 0 < v < math.inf)
_FINITE = _number("a number", math.isfinite)
_INTEGER = Rule("an integer", is_integer, int, "N")
_TEXT = Rule("one text", lambda v: isinstance(v, str), str, "TEXT")
_FUNCTION = Rule("a function, as mlx_lm's make_sampler returns", callable)
_FUNCTIONS = Rule("a list of functions", lambda v: _is_list(v, callable), tuple)
_PRIOR = Rule(
    'a mapping from choices to scores (load a stored one first), a prompt or "batch"', _is_prior
)
_STOP_STRINGS = Rule(
    "a non-empty string or a list of them",
    lambda v: _is_list([v] if isinstance(v, str) else v, lambda s: isinstance(s, str) and s != ""),
    lambda v: (v,) if isinstance(v, str) else tuple(v),
)
_BIASES = Rule(
    "a mapping from token ids to numbers",
    _is_bias,
    lambda v: {int(token): float(bias) for token, bias in v.items()},
)
_VARIABLES = Rule(
    "a mapping from names to values",
    lambda v: isinstance(v, Mapping) and all(isinstance(name, str) for name in v),
    dict,
)
# The command line has no tools, so none of these has a flag.
_TOOLS = Rule("a list of tools", lambda v: isinstance(v, list | tuple), tuple)
_NAME = Rule("'auto', 'required', 'none' or the name of a tool", lambda v: isinstance(v, str))
_NAMES = Rule("a list of names", lambda v: _is_list(v, lambda name: isinstance(name, str)), tuple)
_TOOL_SWITCH = Rule(SWITCH.expected, SWITCH.is_legal)
_BUDGET = Rule(
    "True, False or a budget of tokens",
    lambda v: isinstance(v, bool) or (is_integer(v) and v >= 0),
    lambda v: DEFAULT_THINKING_BUDGET if v is True else int(v) or None,
)


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked options, each with its default, its rule and its help. `docs/api.md` says more."""

    max_tokens: int = _option(
        1024, at_least(1), "the most tokens to write", affects="output", remedy=True
    )
    stop_at: tuple[str, ...] = _option((), _STOP_STRINGS, "end before this text", affects="output")
    temperature: float = _option(0.0, _NOT_NEGATIVE, "0 is greedy")
    top_k: int = _option(0, at_least(0), "draw among the N likeliest tokens")
    top_p: float = _option(1.0, _POSITIVE_SHARE, "draw among the likeliest that add up to X")
    min_p: float = _option(0.0, SHARE, "draw among those at least X times the best", served=True)
    seed: int | None = _option(
        None, _INTEGER, "make the draws repeatable", served=True, affects="output"
    )
    repetition_penalty: float = _option(
        1.0,
        _POSITIVE,
        "weaken the logit of a token already written by this factor",
        served=True,
        remedy=True,
    )
    frequency_penalty: float = _option(
        0.0, _FINITE, "lower a logit by X for each use of its token", remedy=True
    )
    presence_penalty: float = _option(
        0.0, _FINITE, "lower a logit by X once its token is used", remedy=True
    )
    logit_bias: Mapping[int, float] = _option({}, _BIASES, "shift a token's logit")
    sampler: Sampler | None = _option(None, _FUNCTION, "pick each token with this")
    logits_processors: Sequence[LogitsProcessor] = _option((), _FUNCTIONS, "change the logits")
    top_logprobs: int = _option(
        0, at_least(0), "report N alternatives for each token", affects="output"
    )
    chat: bool | None = _option(
        None, SWITCH, "use the chat template (default: if there is one)", is_on=True
    )
    template_kwargs: Mapping[str, object] = _option({}, _VARIABLES, "set the template's variables")
    thinking: int | None = _option(None, _BUDGET, "reason freely before answering")
    on_limit: OnLimit = _option(
        "stop",
        _one_of(OnLimit),
        "close: end validly at the token limit",
        affects="output",
        remedy=True,
    )
    retries: int = _option(
        8, at_least(0), "attempts after a rejected output", affects="output", remedy=True
    )
    fast_forward: bool = _option(True, SWITCH, "feed forced tokens together", affects="speed")
    rank_fields: bool | None = _option(
        None,
        SWITCH,
        "decide JSON values with few options whole (default: on)",
        served=True,
        is_on=True,
    )
    tools: tuple[Any, ...] = _option((), _TOOLS, "the functions that the model may call")
    tool_choice: str = _option("auto", _NAME, "whether it must call one, or which")
    allowed_tools: tuple[str, ...] | None = _option(None, _NAMES, "show all tools, but allow these")
    parallel_tool_calls: bool | None = _option(None, _TOOL_SWITCH, "allow several calls in a turn")
    end: bool | None = _option(
        None, SWITCH, "count the end token (default: for choices in a chat)", served=True
    )
    by: By = _option("sum", _one_of(By), "what to rank by", served=True)
    prior: Prior = _option(None, _PRIOR, "correct the model's bias to a label")
    source: str | None = _option(
        None,
        _TEXT,
        "the text that values are taken from (default: the prompt)",
        served=True,
        affects="output",
    )
    k: int | None = _option(None, at_least(1), "rank only the best N", affects="output")
    stride: int | None = _option(
        None, at_least(1), "step between the windows of a long text", affects="output"
    )
    budget: int = _option(
        1000, at_least(1), "the most prefixes that a search expands", affects="output"
    )

    def changed(self) -> dict[str, Any]:
        """As JSON data, those that are not at their defaults and affect more than the speed."""
        changed = {}
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            is_default = value == option.default or (option.is_on and value is True)
            if option.affects != "speed" and not is_default:
                changed[name] = value
        return _as_json(changed)

    @property
    def ranks_fields(self) -> bool:
        """Logits processors have to see every step, so under them values are written by tokens."""
        return self.rank_fields is not False and not self.logits_processors

    @functools.cached_property
    def penalty(self) -> str | None:
        """The name of a penalty that is in force, if any is."""
        return next(
            (name for name in PENALTIES if getattr(self, name) != OPTIONS[name].default), None
        )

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
            rule = OPTIONS[name].rule
            if not rule.is_legal(value):
                raise ValueError(f"{name} must be {rule.expected}, not {value!r}")
            values[name] = rule.convert(value)

        truncation = values.keys() & {"top_k", "top_p", "min_p"}
        if "sampler" in values and (clash := truncation | values.keys() & {"temperature", "seed"}):
            raise ValueError(f"sampler makes the pick itself, so it excludes {min(clash)}")
        sampling = values.keys() & SamplingOptions.__annotations__.keys()
        if accepted is RankOptions and sampling and values.get("thinking") is None:
            hint = "; for the best few, pass k" if "top_k" in sampling else ""
            raise TypeError(f"a ranking draws nothing, so {min(sampling)} needs thinking{hint}")
        if truncation:
            values.setdefault("temperature", 1.0)
        return cls(**values)


OPTIONS: dict[str, Declaration] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Options)
}


def _as_json(value: Any) -> Any:
    """A tool is known by its definition, and a function by its name."""
    value = getattr(value, "definition", getattr(value, "messages", value))
    if isinstance(value, enum.Enum) or hasattr(value, "tolist"):
        return _as_json(value.value if isinstance(value, enum.Enum) else value.tolist())
    if isinstance(value, Mapping):
        return {str(_as_json(key)): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)

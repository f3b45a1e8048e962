"""A generated or scored text."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import TruncatedError
from .calls import ToolCall
from .fields import Field, Fields, json_fields, quote_field
from .forms import Presentable, as_value
from .logspace import exp_or_inf, log_product
from .ranking import Ranking, brief
from .tokens import Token, Usage
from .truncation import why_cut_short


@dataclass(frozen=True, repr=False)
class Completion(Presentable):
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
    # Of the task's settings, so that a calibration can refuse the results of another.
    _origin: Mapping[str, object] = field(default_factory=dict, compare=False)
    # By JSON Pointer, what is left of a value's confidence where the mask overruled the model.
    _discounts: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def value(self) -> Any:
        """The text parsed as the output type. Raises `TruncatedError` if it was cut short."""
        if self.truncated:
            raise TruncatedError(why_cut_short(self.tokens), self)
        return self._value

    @property
    def logprob(self) -> float:
        return log_product(token.logprob for token in self._steps)

    @property
    def constrained_logprob(self) -> float:
        return log_product(token.constrained_logprob for token in self._steps)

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
            return quote_field(self._value, self.text, self._steps, self._source)
        if not self._is_json:
            return Fields()
        # The space ends a number that is the whole document.
        text = self.text if self.truncated else self.text + " "
        return json_fields(text, self._steps, self._field_rankings, self._discounts, self._source)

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
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if calls:
            message["tool_calls"] = calls
        if calls and self.reasoning:  # Templates show it again until the loop has ended.
            message["reasoning_content"] = self.reasoning
        return message

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Completion:
        """Reload `to_dict()`. `value` comes back as plain JSON data."""
        return as_value.dispatch(Completion)(stored)

    def __repr__(self) -> str:
        calls = f"tool_calls={list(self.tool_calls)}, " if self.tool_calls else ""
        return (
            f"Completion({brief(self.text)}, {calls}logprob={self.logprob:.3f}, "
            f"tokens={len(self.tokens)}, finish_reason={self.finish_reason!r})"
        )

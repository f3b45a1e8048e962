"""`/v1/chat/completions`: its request, and the choices of its reply."""

import codecs
import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ..chat.prompts import PromptEncoder
from ..chat.reasoning import nearest_effort
from ..chat.template import Variables, check_variables
from ..options import DEFAULT_THINKING_BUDGET, Options
from ..results import Alternative, Token
from . import limits
from .answers import Answer, Opening, Question
from .backend import Backend
from .bodies import TopCount, Unused, compiling
from .errors import ApiError, blaming
from .replies import ChoiceWriter, Json, WireFormat, finite, prompt_logprobs, shown
from .tools import Message, Tool, arguments_schema, callable_functions, conversation

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_THINKING_BUDGETS: dict[Effort, int] = {
    "none": 0,
    "minimal": 64,
    "low": 256,
    "medium": DEFAULT_THINKING_BUDGET,
    "high": 4096,
    "xhigh": 8192,
    "max": 16384,
}
# Clients send both, to reach whichever a template has. Here either stands for the model's switch.
_SWITCHES = ("enable_thinking", "thinking")


class ChatBody(WireFormat):
    id_prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"

    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Any = None  # `callable_functions` reads it.
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=limits.TEMPLATE_VARIABLES)
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    verbosity: Literal["medium"] = "medium"
    parallel_tool_calls: Unused = None  # It permits several calls, and there is always one.
    metadata: Unused = None
    prediction: Unused = None
    prompt_cache_key: Unused = None
    prompt_cache_options: Unused = None
    prompt_cache_retention: Unused = None
    safety_identifier: Unused = None
    service_tier: Unused = None
    store: Unused = None

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        return self

    def _reasoning(self, encoder: PromptEncoder) -> tuple[int, Variables]:
        """The budget for reasoning, and the template's variables."""
        template, format, param = encoder.template, encoder.format, "chat_template_kwargs"
        variables = {name: it for name, it in self.chat_template_kwargs.items() if it is not None}
        is_on = format.switch.position(variables)
        for name in _SWITCHES:
            if not isinstance(value := variables.get(name, False), bool):
                raise ApiError(f"{param}.{name} must be true or false", f"{param}.{name}")
            if name in variables:
                is_on = value
                del variables[name]
        try:
            check_variables(variables)
        except ValueError as error:
            raise ApiError(f"chat_{error}", param) from None
        if unknown := [f"{param}.{name}" for name in variables if not template.may_read(name)]:
            raise ApiError(
                f"{unknown[0]} is not supported: the chat template does not read it", unknown[0]
            )

        effort = self.reasoning_effort or ("medium" if is_on else "none")
        if is_on is (effort == "none"):
            raise ApiError(f"reasoning_effort contradicts {param}", "reasoning_effort")
        if effort == "none":
            return 0, variables
        if not format.reasoning:
            raise ApiError(
                "this model has no think tokens, so it cannot reason", "reasoning_effort"
            )
        if self.reasoning_effort and "reasoning_effort" in template.words:
            level = nearest_effort(template, format.switch.on, effort)
            variables.setdefault("reasoning_effort", level)
        return _THINKING_BUDGETS[effort], variables

    def questions(self, backend: Backend) -> list[Question]:
        functions = callable_functions(self.tools, self.tool_choice)
        language = self.language(backend)
        if functions and language:
            raise ApiError("a tool call excludes response_format and structured_outputs", "tools")
        budget, variables = self._reasoning(backend.encoder)
        with blaming("messages"):
            prompt = backend.chat_prompt(conversation(self.messages, functions), budget, variables)
            backend.check_fits(len(prompt.tokens), is_answered=True)

        arguments = {}
        for function in functions:
            with compiling("tools", f"the parameters of {function.name!r}"):
                arguments[function.name] = backend.language(arguments_schema(function))

        # A limit covers reasoning too. Half of it is kept for the answer.
        limit = self.max_completion_tokens or self.max_tokens
        thinking = min(budget, limit // 2) if limit else budget
        limit = limit or Options.max_tokens + budget
        options = self.options(backend, prompt, limit, self.top_logprobs)
        question = Question(
            prompt,
            dataclasses.replace(options, thinking=thinking or None),
            language,
            arguments,
            given=prompt.tokens,
            prompt_top=self.prompt_logprobs,
            streams=self.stream,
        )
        return [question]

    def writer(self) -> ChoiceWriter:
        return ChatWriter(self.logprobs)

    def beside_choices(self, first: Answer) -> Json:
        return prompt_logprobs(first.opening.prompt_tokens, self.prompt_logprobs)


class ChatWriter(ChoiceWriter):
    def __init__(self, has_logprobs: bool) -> None:
        self._has_logprobs = has_logprobs
        self._function: str | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def whole(self, answer: Answer) -> Json:
        self._function, completion = answer.opening.function, answer.completion
        return {
            "message": self._message(completion.text) | _reasoning(completion.reasoning),
            "logprobs": self._logprobs(completion.tokens, end=_end_entry(completion.end)),
        }

    def first(self, opening: Opening) -> Json:
        self._function = opening.function
        return {"delta": self._message("", index=0) | _reasoning(opening.reasoning)}

    def token(self, token: Token) -> Json:
        delta: Json = {"content": token.text}
        if self._function:
            delta = {"tool_calls": [{"index": 0, "function": {"arguments": token.text}}]}
        return {"delta": delta, "logprobs": self._logprobs([token])}

    def last(self, answer: Answer) -> Json:
        # A think block that the model opened unasked is only known with the completion.
        unsent = answer.completion.reasoning if answer.opening.reasoning is None else None
        end = _end_entry(answer.completion.end)
        return {"delta": _reasoning(unsent), "logprobs": self._logprobs([], end=end)}

    def _message(self, text: str, **place: int) -> Json:
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if not self._function:
            return message
        function = {"name": self._function, "arguments": text}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return message | {"content": None, "tool_calls": [call | place]}

    def _logprobs(self, tokens: Sequence[Token], **more: Json | None) -> Json | None:
        if not self._has_logprobs:
            return None
        entries = [self._next_entry(token) for token in tokens]
        key = "arguments" if self._function else "content"
        return {"content": None, "refusal": None, key: entries, **more}

    def _next_entry(self, token: Token) -> Json:
        """Both the texts and the bytes of a choice's entries must spell its content."""
        begun, _ = self._decoder.getstate()
        spelling = token.bytes
        if self._decoder.decode(spelling) != token.text:
            # Part of the token belongs to a stop string, or to the prompt.
            self._decoder.reset()
            spelling = token.text.encode().removeprefix(begun)
        return _entry(token, token.text, spelling)


def _end_entry(token: Token | None) -> Json | None:
    return _entry(token, shown(token), token.bytes) if token else None


def _entry(token: Token, text: str, spelling: bytes) -> Json:
    others = [_scores(other, shown(other), other.bytes) for other in token.alternatives]
    return _scores(token, text, spelling) | {"top_logprobs": others}


def _scores(token: Token | Alternative, text: str, spelling: bytes) -> Json:
    return {
        "token": text,
        "logprob": finite(token.logprob),
        "bytes": list(spelling),
        "id": token.id,
        "constrained_logprob": finite(token.constrained_logprob),
    }


def _reasoning(text: str | None) -> Json:
    # Clients are split between the two names.
    return {} if text is None else {"reasoning": text, "reasoning_content": text}

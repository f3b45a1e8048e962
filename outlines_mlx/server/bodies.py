"""The request bodies. A field that is not listed here is refused, so none is silently ignored."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from . import limits
from .errors import ApiError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
# For fields that have no bearing on the result.
Unused = Any
# More than any body has. Pydantic would take seconds to complain of each of a great many.
_MOST_FIELDS = 100


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"{len(given):,} fields are more than this object can have")
        return {name: value for name, value in given.items() if value is not None}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"only parts of type 'text' are supported, not {kind!r}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string as its 'text'")
    return "".join(part["text"] for part in content)


def _decoded(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


class NamedSchema(Body):
    name: Unused = None
    description: Unused = None
    strict: Unused = None  # Every schema is enforced.
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


class StructuredOutputs(Body):
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    regex: str | None = None
    definition: Annotated[dict[str, Any] | None, BeforeValidator(_decoded)] = Field(
        None, alias="json"
    )
    json_object: bool = False
    grammar: str | None = None
    whitespace_pattern: str | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (self.choice, self.regex, self.definition, self.grammar, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of choice, regex, json, json_object and grammar")
        return self


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Unused = None


class Generation(Body):
    """What the two endpoints share."""

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=limits.STOP_LENGTH)]],
        Field(max_length=limits.STOP_STRINGS),
        BeforeValidator(_listed),
    ] = []
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, fail_fast=True)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: TopCount | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Unused = None

    @property
    def choice_count(self) -> int:
        return self.n

    @model_validator(mode="after")
    def _shared_fields_agree(self) -> Self:
        if self.structured_outputs and self.response_format.type != "text":
            raise ApiError("structured_outputs excludes response_format", "structured_outputs")
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if self.choice_count > limits.CHOICES_PER_REQUEST:
            raise ApiError(
                f"prompts times n is {self.choice_count:,}, "
                f"past the limit of {limits.CHOICES_PER_REQUEST} choices in one request",
                "prompt",
            )
        return self


class CompletionBody(Generation):
    prompt: list[Any]  # Each is text or a list of token ids.
    max_tokens: int | None = Field(None, ge=0)
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(each) is int for each in value)
            return is_ids or isinstance(value, str)

        if is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(is_prompt, given)):
            return given
        raise ValueError("Input should be text, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _asks_for_no_more(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported unless it equals n", "best_of")
        if self.suffix:
            raise ApiError("suffix is not supported", "suffix")
        return self


class FunctionCall(Body):
    name: str
    arguments: str
    parsed_arguments: Unused = None


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Unused = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    # Clients send a reply's message back as they got it.
    annotations: Unused = None
    parsed: Unused = None
    reasoning: Unused = None
    reasoning_content: Unused = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("a message needs content")
        return self


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: Unused = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class TemplateSettings(Body):
    enable_thinking: bool | None = None


class ChatBody(Generation):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Any = None  # `tools.callable_functions` reads it.
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateSettings = TemplateSettings()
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

    @property
    def effort(self) -> Effort:
        is_enabled = self.chat_template_kwargs.enable_thinking
        return self.reasoning_effort or ("medium" if is_enabled else "none")

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        if self.chat_template_kwargs.enable_thinking is (self.effort == "none"):
            raise ApiError("reasoning_effort contradicts enable_thinking", "reasoning_effort")
        return self


class TokenizeBody(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)

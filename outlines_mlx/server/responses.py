"""`/v1/responses`: its request. The server keeps no state, so each one has the whole input."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from . import limits
from .backend import Backend
from .bodies import Body, NamedSchema, Unused
from .conversations import ChatInput, Conversation, Effort, Function, Verbosity
from .errors import ApiError
from .figures import Json
from .items import Item
from .replies import Reply
from .response_events import ResponseReply

_NO_STATE = "the server keeps no state, so send the whole conversation as input"


class InputItem(Item):
    only_defaults: ClassVar[Mapping[str, object]] = {"async": False, "caller": {"type": "direct"}}

    # A reply's output can be sent back as it came.
    encrypted_content: Unused = None
    fields: Unused = None
    logprobs: Unused = None
    parsed_arguments: Unused = None
    probability: Unused = None
    ranking: Unused = None

    @model_validator(mode="before")
    @classmethod
    def _is_known(cls, given: Any) -> Any:
        kind = given.get("type") if isinstance(given, dict) else None
        if kind == "item_reference":
            raise ValueError(f"an item cannot be referred to: {_NO_STATE}")
        if kind not in (None, "message", "function_call", "function_call_output"):
            raise ValueError(f"items of the type {kind!r:.60} are not supported")
        return given

    def plain(self, param: str) -> Json:
        """As a message of a chat."""
        if self.type == "message":
            return {"role": self.needed("role", param), "content": self.needed("content", param)}
        if self.type == "function_call_output":
            output = self.needed("output", param)
            return {"role": "tool", "tool_call_id": self.call_id, "content": output}
        function = {key: self.needed(key, param) for key in ("name", "arguments")}
        call = {"id": self.needed("call_id", param), "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}


class FunctionTool(Function):
    only_defaults: ClassVar[Mapping[str, object]] = {
        "allowed_callers": ["direct"],
        "async": False,
        "defer_loading": False,
    }

    type: Literal["function"]
    output_schema: Unused = None

    @model_validator(mode="before")
    @classmethod
    def _is_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type", "function")) != "function":
            raise ValueError(f"only function tools are supported; the server hosts no {kind!r:.60}")
        return given


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != ("definition" in self.model_fields_set):
            raise ValueError("the type 'json_schema' and the field schema go together")
        return self


class Text(Body):
    format: TextFormat = TextFormat.model_validate({"type": "text"})
    verbosity: Verbosity | None = None


class Reasoning(Body):
    only_defaults: ClassVar[Mapping[str, object]] = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None
    # The reasoning itself is sent.
    summary: Unused = None
    generate_summary: Unused = None


def _as_items(given: Any) -> Any:
    """Earlier reasoning is not shown to the model again. None keeps its place, for errors."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [None if isinstance(it, dict) and it.get("type") == "reasoning" else it for it in given]


class ResponsesBody(Conversation):
    messages_param, effort_param = "input", "reasoning.effort"
    keeps_format_beside_calls = True
    only_defaults: ClassVar[Mapping[str, object]] = {
        **Conversation.only_defaults,
        "background": False,
        "context_management": [],
    }

    input: Annotated[list[InputItem | None], BeforeValidator(_as_items)] = Field(
        [], max_length=limits.MESSAGES, fail_fast=True
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: list[FunctionTool] = Field([], max_length=limits.TOOLS)
    # Its other values ask for parts of items that are never made.
    include: list[str] = Field([], fail_fast=True)
    # Nothing is ever left out: an input that is too long is refused either way.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: Unused = None  # It counts those of hosted tools.
    storage_routing: Unused = None

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: Any) -> Any:
        sent = {k for k, v in given.items() if v is not None} if isinstance(given, dict) else set()
        for name in sent & {"previous_response_id", "conversation", "prompt"}:
            message = f"{name} is not supported: {_NO_STATE}"
            raise ApiError(message, name, code="unsupported_parameter")
        for name in sent & {"response_format", "prompt_logprobs"}:
            message = f"{name} belongs to chat completions"
            raise ApiError(message, name, code="unsupported_parameter")
        return given

    @model_validator(mode="after")
    def _has_one_answer(self) -> Self:
        if self.n > 1:
            raise ApiError("a response has one answer, so n must be 1", "n")
        return self

    @property
    def lists_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or self.top_logprobs > 0

    def json_format(self) -> tuple[str, object]:
        format = self.text.format
        kinds = {"text": None, "json_object": dict, "json_schema": format.definition}
        return "text.format", kinds[format.type]

    def named_schema(self) -> NamedSchema | None:
        return self.text.format if self.text.format.type == "json_schema" else None

    def asked(self) -> ChatInput:
        messages: list[tuple[str, Json]] = []
        if self.instructions:
            messages.append(("instructions", {"role": "system", "content": self.instructions}))
        for index, item in enumerate(self.input):
            if not item:
                continue
            message = item.plain(param := f"input[{index}]")
            last = messages[-1][1] if messages else {}
            # The text and the calls of one turn are items of their own.
            is_joined = "tool_calls" in message or "tool_calls" in last
            if is_joined and message["role"] == last.get("role") == "assistant":
                last["content"] += message["content"]
                last["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
            else:
                messages.append((param, message))
        limit = self.max_output_tokens
        return ChatInput(messages, self.tools, self.reasoning.effort, self.text.verbosity, limit)

    def reply(self, backend: Backend) -> Reply:
        text = self.text.model_dump(by_alias=True, exclude_unset=True)
        repeated = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "temperature": self.used_temperature,
            "text": {"format": {"type": "text"}} | text,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool.model_dump(exclude={"output_schema"}) for tool in self.tools],
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
        }
        return ResponseReply(backend, self, repeated)

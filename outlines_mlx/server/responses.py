"""`/v1/responses`: its request. The server keeps no state, so each one has the whole input."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..policies.generate.tool_schemas import INPUT
from . import limits
from .backend import Backend
from .bodies import Body, HistoryItem, NamedSchema, Unused
from .contents import content_of, hosted_step
from .conversations import ChatInput, Effort, Function, OneAnswer, Verbosity
from .errors import ApiError
from .figures import Json
from .items import Item
from .replies import Reply
from .response_events import Callee, ResponseReply

_NO_STATE = "the server keeps no state, so send the whole conversation as input"
_OF_HOSTED_TOOLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")


class InputItem(Item, HistoryItem):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _from_another_server(cls, given: Any) -> Any:
        kind = given.get("type") if isinstance(given, dict) else None
        if kind in _OF_HOSTED_TOOLS:
            return {"role": "assistant", "content": hosted_step(given)}
        if kind == "item_reference":
            raise ValueError(f"an item cannot be referred to: {_NO_STATE}")
        return given

    def plain(self, param: str) -> Json:
        """As a message of a chat."""
        if self.type == "reasoning":
            thought = self.content if isinstance(self.content, str) else ""
            return {"role": "assistant", "content": "", "reasoning_content": thought}
        if self.type == "message" and self.role == "assistant":
            return {"role": self.role, "content": self.content or ""}
        if self.type == "message":
            return {"role": self.needed("role", param), "content": self.needed("content", param)}
        if self.type.endswith("_output"):
            return {"role": "tool", "tool_call_id": self.call_id, "content": self.output or ""}
        arguments = self.arguments or "{}"
        if self.type == "custom_tool_call":
            arguments = json.dumps({INPUT: self.input or ""}, ensure_ascii=False)
        name = _qualified(self.namespace, self.needed("name", param))
        function = {"name": name, "arguments": arguments}
        call = {"id": self.call_id or "", "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Tool(Function):
    """A function, a custom tool, or a namespace of those."""

    only_defaults: ClassVar[Mapping[str, object]] = {
        "allowed_callers": ["direct"],
        "async": False,
        "defer_loading": False,
    }

    type: Literal["function", "custom", "namespace"]
    format: dict[str, Any] | None = None
    tools: list["Tool"] = Field([], max_length=limits.TOOLS)
    output_schema: Unused = None

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients(cls, given: Any) -> Any:
        kind = given.get("type", "function") if isinstance(given, dict) else "function"
        if kind not in ("function", "custom", "namespace"):
            raise ValueError(f"the client must run its tools; the server hosts no {kind!r:.60}")
        return given

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        own = {"function": "parameters", "custom": "format", "namespace": "tools"}
        for name in self.model_fields_set & {*own.values()} - {own[self.type]}:
            raise ValueError(f"a tool of the type {self.type!r} has no {name}")
        if any(each.type == "namespace" for each in self.tools):
            raise ValueError("a namespace cannot hold another")
        return self

    def members(self) -> list[tuple[Callee, Json]]:
        """Each tool as replies name it, and as the library takes it."""
        if self.type != "namespace":
            custom = {"type", "name", "description", "format"}
            plain = self.model_dump(include=custom) if self.type == "custom" else self.plain()
            return [(Callee(self.name, None, self.type == "custom"), plain)]
        members = []
        for ((callee, plain),) in (each.members() for each in self.tools):
            plain["name"] = _qualified(self.name, callee.name)
            plain["description"] = "\n".join(filter(None, [self.description, plain["description"]]))
            members.append((callee._replace(namespace=self.name), plain))
        return members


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
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(OneAnswer):
    messages_param, effort_param = "input", "reasoning.effort"
    keeps_format_beside_calls = True
    only_defaults: ClassVar[Mapping[str, object]] = {
        **OneAnswer.only_defaults,
        "background": False,
        "context_management": [],
    }

    input: Annotated[list[InputItem], BeforeValidator(_as_items)] = Field(
        [], max_length=limits.MESSAGES, fail_fast=True
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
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
        return given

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
            message = item.plain(param := f"input[{index}]")
            last = messages[-1][1] if messages else {}
            # The reasoning, the text and the calls of one turn are items of their own.
            is_joined = "tool_calls" in message or "tool_calls" in last or not last.get("content")
            if is_joined and message["role"] == last.get("role") == "assistant":
                _join(last, message)
            else:
                messages.append((param, message))
        tools = [plain for tool in self.tools for _, plain in tool.members()]
        limit = self.max_output_tokens
        return ChatInput(messages, tools, self.reasoning.effort, self.text.verbosity, limit)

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
            "tools": [_repeated(tool) for tool in self.tools],
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
        }
        callees = {it["name"]: callee for tool in self.tools for callee, it in tool.members()}
        return ResponseReply(backend, self, repeated, callees)


def _join(turn: Json, item: Json) -> None:
    texts = [[it] if isinstance(it, str) else it for it in (turn["content"], item["content"])]
    turn["content"] = content_of([*texts[0], *texts[1]])
    for key in item.keys() & {"reasoning_content", "tool_calls"}:
        turn[key] = turn[key] + item[key] if key in turn else item[key]


def _repeated(tool: Tool) -> Json:
    needed = {"parameters": None, "strict": None} if tool.type == "function" else {}
    return {"description": "", **needed, **tool.model_dump(exclude_unset=True)}

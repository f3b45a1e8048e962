"""`/v1/messages`, Anthropic's format: its request."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from . import limits
from .backend import Backend
from .bodies import Body, NamedSchema, Stops, Unused
from .contents import content_of, hosted_step
from .conversations import ChatInput, Effort, OneAnswer, ToolName
from .errors import ApiError
from .figures import Json
from .message_events import MessageReply
from .replies import Reply

_OF_HOSTED_TOOLS = ("_tool_use", "_tool_result")


def _as_blocks(given: object) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


Blocks = Annotated[list[dict[str, Any]], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks = []  # noqa: RUF012
    id: Unused = None

    def messages(self, param: str) -> Iterator[Json]:
        """As messages of a chat: one for each tool's result, and then one for the rest."""
        parts: list[str | Json] = []
        message: Json = {"role": self.role}
        has_results = False
        for block in self.content:
            match self.role, block:
                case "assistant", {"type": "tool_use", "id": str(id_), "name": str(name)}:
                    arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                    function = {"name": name, "arguments": arguments}
                    call = {"id": id_, "type": "function", "function": function}
                    message.setdefault("tool_calls", []).append(call)
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    message["reasoning_content"] = message.get("reasoning_content", "") + text
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # Only the server that wrote it can read it.
                case "assistant", {"type": str(kind)} if kind.endswith(_OF_HOSTED_TOOLS):
                    parts.append(hosted_step(block))
                case "user", {"type": "tool_result", "tool_use_id": str(id_)}:
                    has_results = True
                    yield {"role": "tool", "tool_call_id": id_, "content": _result(block, param)}
                case _:
                    parts += _parts([block], param)
        if parts or not has_results:
            yield message | {"content": content_of(parts, "\n")}


def _result(block: Json, param: str) -> object:
    parts = list(_parts(block.get("content") or [], param, of_a_tool=True))
    if block.get("is_error") and not str(parts[:1] and parts[0]).lower().startswith("error"):
        parts.insert(0, "Error:")
    return content_of(parts, "\n")


def _parts(content: object, param: str, of_a_tool: bool = False) -> Iterator[str | Json]:
    """The texts and pictures of some blocks."""
    blocks = _as_blocks(content)
    for block in blocks if isinstance(blocks, list) else [blocks]:
        match block:
            case {"type": "text", "text": str(text)}:
                yield text
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                yield {"type": "image_url", "image_url": f"data:;base64,{data}"}
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                yield {"type": "image_url", "image_url": url}
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                yield from (str(block[key]) for key in ("title", "context") if block.get(key))
                yield text
            case {"type": "document"} if of_a_tool:  # A refusal would come with every later turn.
                yield "[A document that you cannot see.]"
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield name
            case {"type": "search_result", "title": str(title), "source": str(source)}:
                yield f"{title} ({source})"
                yield from _parts(block.get("content") or [], param)
            case _:
                expected = "expected text, an image, a document of plain text or a tool's block"
                raise ApiError(f"{param}: {expected}, not {block!r:.60}", param)


class Tool(Body):
    only_defaults: ClassVar[Mapping[str, object]] = {
        "allowed_callers": ["direct"],
        "defer_loading": False,
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    cache_control: Unused = None
    eager_input_streaming: Unused = None
    strict: Unused = None  # Every schema is enforced.

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type") or "custom") != "custom":
            raise ValueError(f"a tool needs an input_schema; the server hosts no {kind!r:.60}")
        return given

    def plain(self) -> Json:
        examples = [f"Example: {json.dumps(it, ensure_ascii=False)}" for it in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return {"name": self.name, "description": description, "parameters": self.input_schema}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=1)
    display: Unused = None  # The reasoning itself is sent.


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(OneAnswer):
    messages_param, effort_param = "messages", "thinking"

    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: Blocks = []  # noqa: RUF012
    max_tokens: int | None = Field(None, ge=1)
    stop: Stops = Field([], alias="stop_sequences")
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # Its earlier place.
    cache_control: Unused = None
    # It lets a server shorten a history. This one shows all of it, or refuses it as too long.
    context_management: Unused = None
    diagnostics: Unused = None
    inference_geo: Unused = None
    speed: Unused = None

    @model_validator(mode="before")
    @classmethod
    def _with_usual_choice(cls, given: Any) -> Any:
        """`tool_choice` as the other formats have it."""
        choice = given.get("tool_choice") if isinstance(given, dict) else None
        match choice:
            case None:
                return given
            case {"type": "auto" | "none" | "any" as mode}:
                usual: Json = {"tool_choice": "required" if mode == "any" else mode}
            case {"type": "tool", "name": str(name)}:
                usual = {"tool_choice": {"type": "function", "name": name}}
            case _:
                message = "tool_choice must be of the type auto, any, none, or tool with a name"
                raise ApiError(message, "tool_choice")
        if choice.get("disable_parallel_tool_use"):
            usual["parallel_tool_calls"] = False
        return given | usual

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("thread"):
            # On this code, the client's tool runner goes on without a thread.
            message = "thread is not supported: the server keeps no state, so send all messages"
            raise ApiError(message, "thread", code="thread_unsupported_request")
        return given

    @model_validator(mode="after")
    def _lists_no_logprobs(self) -> Self:
        if self.top_logprobs:
            message = "top_logprobs belongs to chat completions"
            raise ApiError(message, "top_logprobs", code="unsupported_parameter")
        return self

    @property
    def lists_logprobs(self) -> bool:
        return False

    def json_format(self) -> tuple[str, object]:
        format = self.named_schema()
        return "output_config.format", format.definition if format else None

    def named_schema(self) -> NamedSchema | None:
        return self.output_config.format or self.output_format

    def asked(self) -> ChatInput:
        turns = {f"messages[{index}]": turn for index, turn in enumerate(self.messages)}
        messages = [(param, it) for param, turn in turns.items() for it in turn.messages(param)]
        if system := content_of(list(_parts(self.system, "system")), "\n\n"):
            messages.insert(0, ("system", {"role": "system", "content": system}))
        asked = ChatInput(messages, [it.plain() for it in self.tools], None, None, self.max_tokens)
        if not (thinking := self.thinking):
            return asked  # Effort is a budget for reasoning, and none is asked for.
        if thinking.type == "disabled":
            return asked._replace(effort="none")
        return asked._replace(
            effort=self.output_config.effort or "medium",
            budget=thinking.budget_tokens,
            may_not_reason=thinking.type != "enabled",
        )

    def reply(self, backend: Backend) -> Reply:
        return MessageReply(backend, self)

    def converted(self, backend: Backend) -> Json:
        """The reply of `count_tokens`."""
        return {"input_tokens": len(self.encoded(backend)[1].tokens)}

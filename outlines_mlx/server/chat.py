"""`/v1/chat/completions`: its request, and the choices of its reply."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..results import Token
from ..results.calls import CallStart, Thought
from . import limits
from .answers import Event, Output
from .bodies import Body, HistoryItem, Unused
from .choices import ChoicesBody, ChoiceWriter
from .contents import Content, content_of, picture
from .conversations import ChatInput, Conversation, Effort, Function, Verbosity
from .errors import ApiError
from .figures import Entries, Json, end_entry, prompt_logprobs

_CALL_KEYS = {"id": True, "type": True, "function": {"name", "arguments"}}
_MESSAGE_KEYS: dict[str, Any] = dict.fromkeys(["role", "content", "name", "tool_call_id"], True)
_MESSAGE_KEYS["tool_calls"] = {"__all__": _CALL_KEYS}


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal", "image_url"):
            raise ValueError(
                f"only parts of type 'text' and 'image_url' are supported, not {kind!r}"
            )
        if kind != "image_url" and not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string as its {kind!r}")
    return content_of(
        [picture(it) if it["type"] == "image_url" else it[it["type"]] for it in content]
    )


def _as_text(arguments: object) -> object:
    """Ollama's clients keep arguments as data."""
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class FunctionCall(HistoryItem):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_text)] = "{}"


class ToolCall(HistoryItem):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(HistoryItem):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Content, BeforeValidator(_joined)] = ""
    refusal: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError("a message needs content")
        return self

    def plain(self) -> Json:
        content = self.content
        if self.refusal:
            parts = [content] if isinstance(content, str) else content
            content = content_of([*filter(None, parts), self.refusal], "\n")
        message = self.model_dump(include=_MESSAGE_KEYS, exclude_none=True) | {"content": content}
        if isinstance(thought := self.reasoning_content or self.reasoning, str):
            message["reasoning_content"] = thought
        return message


class Tool(Body):
    type: Literal["function"]
    function: Function
    cache_control: Unused = None


class ChatBody(Conversation, ChoicesBody):
    id_prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"
    messages_param, effort_param = "messages", "reasoning_effort"
    only_defaults: ClassVar[Mapping[str, object]] = {
        **Conversation.only_defaults,
        "add_generation_prompt": True,
        "add_special_tokens": False,
        "best_of": 1,
        "continue_final_message": False,
        "documents": [],
        "echo": False,
        "functions": [],
        "include_reasoning": True,
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    verbosity: Verbosity | None = None
    prediction: Unused = None

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        return self

    @property
    def lists_logprobs(self) -> bool:
        return self.logprobs

    def asked(self) -> ChatInput:
        return ChatInput(
            [(f"messages[{i}].tool_call_id", it.plain()) for i, it in enumerate(self.messages)],
            [tool.function.plain() for tool in self.tools],
            self.reasoning_effort,
            self.verbosity,
            self.max_completion_tokens or self.max_tokens,
        )

    def writer(self) -> ChoiceWriter:
        return ChatWriter(self.logprobs)

    def beside_choices(self, first: Output) -> Json:
        return prompt_logprobs(first.opening.prompt_tokens, self.prompt_logprobs)


class ChatWriter(ChoiceWriter):
    def __init__(self, has_logprobs: bool) -> None:
        self._has_logprobs = has_logprobs
        self._entries = Entries()
        self._has_begun = False
        self._calls = 0

    def whole(self, answer: Output) -> Json:
        completion = answer.completion
        message = completion.to_message() | {"refusal": None}
        if completion.reasoning is not None:
            message |= _reasoning(completion.reasoning)
        arguments = None
        if calls := completion.tool_calls:
            message["content"] = completion.text or None
            arguments = [token for call in calls for token in call.completion.tokens]
        content = None if message["content"] is None else completion.tokens
        logprobs = self._logprobs(content, arguments, end=end_entry(completion.end))
        return {"message": message, "logprobs": logprobs}

    def pieces(self, event: Event) -> Iterator[Json]:
        match event:
            case Thought(text):
                yield {"delta": self._role() | _reasoning(text)}
            case CallStart(id_, name):
                call = {"id": id_, "type": "function", "function": {"name": name, "arguments": ""}}
                self._calls += 1
                yield {"delta": self._role() | self._of_call(call)}
            case Token(text=text) if self._calls:
                delta = self._of_call({"function": {"arguments": text}})
                yield {"delta": delta, "logprobs": self._logprobs(None, [event])}
            case Token(text=text):
                if role := self._role():
                    yield {"delta": role | {"content": ""}}
                yield {"delta": {"content": text}, "logprobs": self._logprobs([event], None)}
            case Output(completion=completion):
                if not (completion.tokens or self._calls):
                    yield {"delta": self._role() | {"content": ""}}
                logprobs = self._logprobs(
                    None if self._calls else [],
                    [] if self._calls else None,
                    end=end_entry(completion.end),
                )
                # openai's stream helper keeps what is in a delta, and nothing beside it.
                yield {"delta": event.figures(), "logprobs": logprobs}

    def _role(self) -> Json:
        """What the first chunk has, and no other."""
        is_first, self._has_begun = not self._has_begun, True
        return {"role": "assistant", "content": None, "refusal": None} if is_first else {}

    def _of_call(self, part: Json) -> Json:
        return {"tool_calls": [{"index": self._calls - 1} | part]}

    def _logprobs(
        self, content: Sequence[Token] | None, arguments: Sequence[Token] | None, **more: object
    ) -> Json | None:
        if not self._has_logprobs:
            return None
        lists = {"content": content, "arguments": arguments}
        entries = {k: [*map(self._entries.add, it)] for k, it in lists.items() if it is not None}
        return {"content": None, "refusal": None, **entries, **more}


def _reasoning(text: str) -> Json:
    # Clients are split between the two names.
    return {"reasoning": text, "reasoning_content": text}

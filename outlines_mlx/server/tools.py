"""Messages and tools. A call is written as one line of JSON, so it works with any chat template."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..chat import messages as chat
from ..chat.messages import AFTER_NAME, BEFORE_NAME
from ..constraints.constraint import Language
from ..constraints.python_types.choices import choice_language
from ..engine.protocol import Policy
from ..policies.rank import pick, rank
from ..policies.task import Task
from ..results import Ranking
from .bodies import Body, Unused
from .errors import ApiError

_CALL_KEYS = {"id": True, "type": True, "function": {"name", "arguments"}}
_MESSAGE_KEYS: dict[str, Any] = dict.fromkeys(["role", "content", "name", "tool_call_id"], True)
_MESSAGE_KEYS["tool_calls"] = {"__all__": _CALL_KEYS}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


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
    parameters: dict[str, Any] = Field(_NO_PARAMETERS)
    strict: Unused = None


class Tool(Body):
    type: Literal["function"]
    function: Function


def callable_functions(tools: Sequence[Tool], tool_choice: object) -> list[Function]:
    """The functions of which the reply must call one. Empty if it is to be text."""
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise ApiError("two tools have the same name", "tools")
    match tool_choice:
        case "none":
            return []
        case None | "auto" if not functions:
            return []
        case None | "auto":
            problem = (
                "tool_choice 'auto', the default with tools, is not supported: the server cannot "
                "tell whether the model wants a tool. Pass 'required', 'none' or a named function"
            )
        case "required":
            if functions:
                return list(functions.values())
            problem = "tool_choice 'required' needs tools"
        case {"type": "function", "function": {"name": str(name)}}:
            if name in functions:
                return [functions[name]]
            problem = f"tool_choice names {name!r}, which is not among the tools"
        case _:
            problem = (
                "tool_choice must be 'required', 'none' or "
                '{"type": "function", "function": {"name": ...}}'
            )
    raise ApiError(problem, "tool_choice")


def arguments_schema(function: Function) -> dict[str, Any]:
    schema = {"type": "object"} | function.parameters
    if schema["type"] != "object":
        raise ApiError(f"the parameters of {function.name!r} must have the type 'object'", "tools")
    return schema


def conversation(messages: Sequence[Message], functions: Sequence[Function]) -> list[chat.Message]:
    """The messages as the library takes them, with a description of any `functions`."""
    if messages[-1].tool_calls:
        raise ApiError("the last message has tool_calls, but no results follow it", "messages")
    called: set[str | None] = set()
    for index, message in enumerate(messages):
        called.update(call.id for call in message.tool_calls)
        if message.role == "tool" and message.tool_call_id not in called:
            raise ApiError(
                f"no earlier tool call has the id {message.tool_call_id!r}",
                f"messages[{index}].tool_call_id",
            )
    given = [message.model_dump(include=_MESSAGE_KEYS, exclude_none=True) for message in messages]
    if not functions:
        return chat.as_messages(given)
    # Earlier calls are shown as the model is to write the next.
    plain = chat.plain_calls(chat.as_messages(given))
    system = [plain.pop(0)["content"]] if plain[0]["role"] in ("system", "developer") else []
    return [{"role": "system", "content": "\n\n".join([*system, _menu(functions)])}, *plain]


def _menu(functions: Sequence[Function]) -> str:
    described = [
        json.dumps(function.model_dump(exclude={"strict"}), ensure_ascii=False)
        for function in functions
    ]
    instruction = 'Reply with one call, written as {"name": ..., "arguments":{...}}.'
    return "\n".join(["You can call these functions:", *described, instruction])


def begin_call(
    task: Task, functions: Mapping[str, Language]
) -> Policy[tuple[Task, str, Ranking | None]]:
    """Pick a function by ranking whole names. The task that is returned writes its arguments."""
    name, ranking = next(iter(functions)), None
    if len(functions) > 1:
        # The stop strings and the token limit are about the arguments.
        whole = dataclasses.replace(task.options, end=False, stop_at=(), on_limit="close")
        naming = dataclasses.replace(_continued(task, BEFORE_NAME), options=whole, streams=False)
        ranked = yield from rank(naming, choice_language([f + AFTER_NAME for f in functions]))
        name = pick(naming, ranked).text.removesuffix(AFTER_NAME)
        bare = (dataclasses.replace(c, text=c.text.removesuffix(AFTER_NAME)) for c in ranked)
        ranking = dataclasses.replace(ranked, candidates=tuple(bare))
    return _continued(task, chat.call_lead(name)), name, ranking


def _continued(task: Task, text: str) -> Task:
    tokens = task.prompt.tokens + task.vocabulary.encode((task.prompt.lead + text).encode())
    task.encoder.check_fits("the prompt with the start of its call", len(tokens))
    prompt = dataclasses.replace(task.prompt, tokens=tokens, lead="")
    return dataclasses.replace(task, prompt=prompt)

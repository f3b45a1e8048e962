"""What the formats for chats share: messages, tools and reasoning become a task."""

import abc
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ..chat.messages import as_messages
from ..chat.prompts import Prompt, PromptEncoder
from ..chat.reasoning import nearest_effort
from ..chat.template import Variables, check_variables
from ..chat.tools import with_instruction
from ..errors import ConstraintError
from ..options import DEFAULT_THINKING_BUDGET
from ..tasks import Generate
from . import limits
from .answers import Respond, SentPrompt
from .backend import Backend
from .bodies import Body, TopCount, Unused
from .contents import count_pictures, without_pictures
from .errors import ApiError, blaming
from .figures import Json
from .replies import WireFormat

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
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


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Any = None  # The library checks it, and reads past the usual slips.
    strict: Unused = None  # Every schema is enforced.

    def plain(self) -> Json:
        """As the library takes a tool."""
        return self.model_dump(include={"name", "description", "parameters"})


class ChatInput(NamedTuple):
    """What the formats say in different words. Each message has its place in the body."""

    messages: list[tuple[str, Json]]
    tools: list[Json]
    effort: Effort | None
    verbosity: Verbosity | None
    limit: int | None
    # Tokens for reasoning, in place of those of the effort.
    budget: int | None = None
    # Whether a model that cannot reason may just answer.
    may_not_reason: bool = False


class Conversation(WireFormat):
    has_history = True
    messages_param: ClassVar[str]
    effort_param: ClassVar[str]
    # Whether clients send a format for text even when they require a call, and so get no text.
    keeps_format_beside_calls: ClassVar[bool] = False

    top_logprobs: TopCount = 0
    tool_choice: Any = None  # `_tool_options` reads it.
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=limits.TEMPLATE_VARIABLES)
    metadata: Unused = None
    prompt_cache_key: Unused = None
    prompt_cache_options: Unused = None
    prompt_cache_retention: Unused = None
    safety_identifier: Unused = None
    service_tier: Unused = None
    store: Unused = None

    @abc.abstractmethod
    def asked(self) -> ChatInput: ...

    @property
    def has_tools(self) -> bool:
        return bool(self.tools and self.tool_choice != "none")

    @property
    def picture_count(self) -> int:
        return count_pictures(message["content"] for _, message in self.asked().messages)

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or self.has_tools

    def prepare(self, backend: Backend) -> tuple[Respond, list[SentPrompt]]:
        task, prompt = self.encoded(backend)
        with blaming(self.messages_param):
            backend.check_fits(len(prompt.tokens), is_answered=True)
        return task, [SentPrompt(prompt, prompt.tokens)]

    def encoded(self, backend: Backend) -> tuple[Respond, Prompt]:
        """The task, and its prompt, which may be too long for the context."""
        asked, constraint = self.asked(), self.constraint(backend)
        tools = self._tool_options(asked.tools)
        _check_tools(backend, tools)
        if constraint and tools["tool_choice"] == "required":
            if not self.keeps_format_beside_calls:
                message = "a required tool call excludes response_format and structured_outputs"
                raise ApiError(message, "tools")
            constraint = None
        if asked.may_not_reason and not backend.encoder.format.reasoning:
            asked = asked._replace(effort=None, budget=None)
        budget, variables = self._reasoning(backend.encoder, asked.effort)
        if asked.verbosity and "verbosity" in backend.encoder.template.words:
            variables = {"verbosity": asked.verbosity, **variables}
        thinking = asked.budget or budget
        # A limit covers reasoning too. Half of it is kept for the answer, unless both are given.
        if asked.limit and thinking and not (asked.budget and asked.budget < asked.limit):
            thinking = max(1, min(thinking, asked.limit // 2))
        task = self.task(
            backend,
            constraint,
            asked.limit or backend.max_tokens,
            self.prompt_logprobs,
            top_logprobs=self.top_logprobs,
            chat=True,
            template_kwargs=variables,
            thinking=thinking,
            **tools,
        )
        if not asked.limit:  # A calibration may have brought a budget of its own.
            task.limit = backend.max_tokens + (task.options.thinking or 0)
        with blaming(self.messages_param):
            messages = as_messages(self._history(asked.messages, backend.encoder))
            # The prompts of a calibration's results did not show their schema.
            schema = self.named_schema() if constraint and not task.is_calibrated else None
            if schema and schema.instruction:
                messages = with_instruction(messages, schema.instruction)
            return task, task.encode(messages)

    def sets(self, option: str) -> bool:
        if option == "thinking":
            return bool(self.asked().effort or self.chat_template_kwargs)
        return super().sets(option)

    def _tool_options(self, tools: list[Json]) -> Json:
        """As the library takes them. The shapes of both of OpenAI's formats are understood."""
        given = {"tools": tools, "parallel_tool_calls": self.parallel_tool_calls}
        match self.tool_choice:
            case None | "auto" | "required" | "none" as mode:
                return given | {"tool_choice": mode}
            case {"type": "allowed_tools", **rest}:
                match rest.get("allowed_tools", rest):
                    case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                        names = [name for each in allowed for name in _names_in(each, tools)]
                        return given | {"tool_choice": mode, "allowed_tools": names}
            case {"type": "function" | "custom"} as named:
                one = {"allowed_tools": _names_in(named, tools), "parallel_tool_calls": False}
                return given | {"tool_choice": "required", **one}
        raise ApiError(
            "tool_choice must be 'auto', 'required', 'none', a function, "
            "or allowed_tools with a mode and tools",
            "tool_choice",
        )

    def _history(self, placed: list[tuple[str, Json]], encoder: PromptEncoder) -> list[Json]:
        """The messages as they are to be shown. A result whose call is gone is shown too."""
        messages = [each for _, each in placed]
        if messages and messages[-1].get("tool_calls"):
            message = "the last message has tool calls, but no results follow it"
            raise ApiError(message, self.messages_param)
        if placed and all(each["role"] == "tool" for each in messages):
            answered = messages[0].get("tool_call_id")
            raise ApiError(f"no earlier tool call has the id {answered!r}", placed[0][0])
        names: dict[str, str] = {}
        for each in messages:
            calls = each.get("tool_calls", ())
            names |= {call["id"]: call["function"]["name"] for call in calls}
            if not calls:  # Reasoning is kept within a tool loop.
                each.pop("reasoning_content", None)
            if each["role"] == "tool" and (name := names.get(each.get("tool_call_id") or "")):
                each.setdefault("name", name)  # Some templates show a result by it.
            if each["role"] == "tool" and not encoder.reads_pictures:
                each["content"] = without_pictures(each["content"])
        return messages

    def _reasoning(self, encoder: PromptEncoder, asked: Effort | None) -> tuple[int, Variables]:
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

        effort = asked or ("medium" if is_on else "none")
        if is_on is (effort == "none"):
            raise ApiError(f"{self.effort_param} contradicts {param}", self.effort_param)
        if effort == "none":
            return 0, variables
        if not format.reasoning:
            raise ApiError("this model has no think tokens, so it cannot reason", self.effort_param)
        if asked and "reasoning_effort" in template.words:
            level = nearest_effort(template, format.switch.on, effort)
            variables.setdefault("reasoning_effort", level)
        return _THINKING_BUDGETS[effort], variables


class OneAnswer(Conversation):
    """A format whose reply is one answer, and not a list of choices."""

    @model_validator(mode="after")
    def _asks_for_one_answer(self) -> Self:
        for name in self.model_fields_set & {"response_format", "prompt_logprobs"}:
            message = f"{name} belongs to chat completions"
            raise ApiError(message, name, code="unsupported_parameter")
        if self.n > 1:
            raise ApiError("this route gives one answer, so n must be 1", "n")
        return self


def _check_tools(backend: Backend, given: Json) -> None:
    """So that an error names its field. What is compiled here stays compiled for the task."""
    try:
        Generate(backend.model, **given)
    except ConstraintError as error:
        raise ApiError(f"tools: {error}", "tools", code="invalid_constraint") from None
    except ValueError as error:
        is_choice = str(error).startswith("tool_choice")
        raise ApiError(str(error), "tool_choice" if is_choice else "tools") from None


def _names_in(tool: object, tools: list[Json]) -> list[str]:
    """What an entry of a `tool_choice` allows. A namespace's tools are `namespace.name`."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return [name]
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return [f"{namespace}.{name}"]
        case {"type": "function" | "custom", "name": str(name)}:
            names = [each["name"] for each in tools]
            within = [each for each in names if each.endswith(f".{name}")]
            return within if within and name not in names else [name]
        case {"type": "namespace", "name": str(name)}:
            return [it["name"] for it in tools if it["name"].startswith(f"{name}.")] or [name]
    raise ApiError(f"tool_choice can only name functions, not {tool!r:.80}", "tool_choice")

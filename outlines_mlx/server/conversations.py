"""What chat completions and responses share: messages, tools and reasoning become a task."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from ..chat.messages import as_messages
from ..chat.prompts import PromptEncoder
from ..chat.reasoning import nearest_effort
from ..chat.template import Variables, check_variables
from ..chat.tools import with_instruction
from ..errors import ConstraintError
from ..options import DEFAULT_THINKING_BUDGET, Options
from ..tasks import Generate
from . import limits
from .answers import Respond, SentPrompt
from .backend import Backend
from .bodies import Body, TopCount, Unused
from .errors import ApiError, blaming
from .figures import Json
from .replies import WireFormat

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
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
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: Unused = None  # Every schema is enforced.


class ChatInput(NamedTuple):
    """What the two formats say in different words. Each message has its place in the body."""

    messages: list[tuple[str, Json]]
    functions: Sequence[Function]
    effort: Effort | None
    verbosity: Verbosity | None
    limit: int | None


class Conversation(WireFormat):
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
    def is_constrained(self) -> bool:
        return super().is_constrained or bool(self.tools and self.tool_choice != "none")

    def prepare(self, backend: Backend) -> tuple[Respond, list[SentPrompt]]:
        asked, constraint = self.asked(), self.constraint(backend)
        tools = self._tool_options(asked.functions)
        _check_tools(backend, tools)
        if constraint and tools["tool_choice"] == "required":
            if not self.keeps_format_beside_calls:
                message = "a required tool call excludes response_format and structured_outputs"
                raise ApiError(message, "tools")
            constraint = None
        budget, variables = self._reasoning(backend.encoder, asked.effort)
        if asked.verbosity and "verbosity" in backend.encoder.template.words:
            variables = {"verbosity": asked.verbosity, **variables}
        # A limit covers reasoning too. Half of it is kept for the answer.
        thinking = max(1, min(budget, asked.limit // 2)) if asked.limit and budget else budget
        task = self.task(
            backend,
            constraint,
            asked.limit or Options.max_tokens,
            self.prompt_logprobs,
            top_logprobs=self.top_logprobs,
            chat=True,
            template_kwargs=variables,
            thinking=thinking,
            **tools,
        )
        if not asked.limit:  # A calibration may have brought a budget of its own.
            task.limit = Options.max_tokens + (task.options.thinking or 0)
        with blaming(self.messages_param):
            messages = as_messages(self._checked(asked.messages))
            # The prompts of a calibration's results did not show their schema.
            schema = self.named_schema() if constraint and not task.is_calibrated else None
            if schema and schema.instruction:
                messages = with_instruction(messages, schema.instruction)
            prompt = task.encode(messages)
            backend.check_fits(len(prompt.tokens), is_answered=True)
        return task, [SentPrompt(prompt, prompt.tokens)]

    def sets(self, option: str) -> bool:
        if option == "thinking":
            return bool(self.asked().effort or self.chat_template_kwargs)
        return super().sets(option)

    def _tool_options(self, functions: Sequence[Function]) -> Json:
        """As the library takes them. The shapes of both formats are understood."""
        tools = [
            each.model_dump(include={"name", "description", "parameters"}) for each in functions
        ]
        given = {"tools": tools, "parallel_tool_calls": self.parallel_tool_calls}
        match self.tool_choice:
            case None | "auto" | "required" | "none" as mode:
                return given | {"tool_choice": mode}
            case {"type": "allowed_tools", **rest}:
                match rest.get("allowed_tools", rest):
                    case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                        names = [_name_in(each) for each in allowed]
                        return given | {"tool_choice": mode, "allowed_tools": names}
            case {"type": "function"} as named:
                one = {"allowed_tools": [_name_in(named)], "parallel_tool_calls": False}
                return given | {"tool_choice": "required", **one}
        raise ApiError(
            "tool_choice must be 'auto', 'required', 'none', a function, "
            "or allowed_tools with a mode and tools",
            "tool_choice",
        )

    def _checked(self, messages: list[tuple[str, Json]]) -> list[Json]:
        """Each result answers a call, and gets its name, by which some templates show it."""
        if messages and messages[-1][1].get("tool_calls"):
            message = "the last message has tool calls, but no results follow it"
            raise ApiError(message, self.messages_param)
        names: dict[str | None, str] = {}
        for param, each in messages:
            names |= {call["id"]: call["function"]["name"] for call in each.get("tool_calls", ())}
            if each["role"] == "tool":
                if (answered := each.get("tool_call_id")) not in names:
                    raise ApiError(f"no earlier tool call has the id {answered!r}", param)
                each.setdefault("name", names[answered])
        return [each for _, each in messages]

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


def _check_tools(backend: Backend, given: Json) -> None:
    """So that an error names its field. What is compiled here stays compiled for the task."""
    try:
        Generate(backend.model, **given)
    except ConstraintError as error:
        raise ApiError(f"tools: {error}", "tools", code="invalid_constraint") from None
    except ValueError as error:
        is_choice = str(error).startswith("tool_choice")
        raise ApiError(str(error), "tool_choice" if is_choice else "tools") from None


def _name_in(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
    raise ApiError(f"tool_choice can only name functions, not {tool!r:.80}", "tool_choice")

"""The tools of a call: checked, described for the template, and compiled for the mask."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

from ... import limits
from ...chat.prompts import PromptEncoder
from ...constraints.compiler import Compiler
from ...constraints.constraint import Language, language_of
from ...constraints.python_types.json_types import json_type
from ...constraints.schema.compiling import JsonStyle
from ...constraints.schema.deadline import Deadline
from ...errors import ConstraintError
from ...options import Options
from ...tokens.vocabulary import MarkupVocabulary, Vocabulary

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_KEYS = {"type", "name", "description", "parameters", "strict"}


@dataclasses.dataclass(frozen=True)
class Tool:
    """The model is shown every tool. It may call those that have a `language` for arguments."""

    name: str
    definition: Mapping[str, object]
    language: Language | None
    # What the arguments are written with.
    vocabulary: Vocabulary


class Toolbox:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def prepare(self, options: Options) -> Options:
        """`options` with `Tool`s as its tools, and "auto" or "required" as its `tool_choice`."""
        if not options.tools and (options.tool_choice, options.allowed_tools) == ("auto", None):
            return options
        limits.TOOLS.check(len(options.tools))
        described = [_described(tool) for tool in options.tools]
        names = [function["name"] for function, _ in described]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tools have the same name, {twice!r}")
        choice, allowed = options.tool_choice, options.allowed_tools
        if choice == "none":
            return dataclasses.replace(options, tools=(), tool_choice="auto", allowed_tools=None)
        if choice not in ("auto", "required"):
            if allowed is not None:
                raise ValueError("tool_choice names a tool, so it excludes allowed_tools")
            choice, allowed = "required", (choice,)
            options = dataclasses.replace(options, parallel_tool_calls=False)
        if unknown := [name for name in allowed or () if name not in names]:
            raise ValueError(f"tool_choice allows {unknown[0]!r}, which is not among the tools")
        if choice == "required" and (not names or allowed == ()):
            raise ValueError("tool_choice 'required' needs tools")
        if options.parallel_tool_calls is None:
            # A model that has not learnt to call, and is made to, tends to repeat its call.
            may_repeat = choice == "auto" or self._encoder.format.tools is not None
            options = dataclasses.replace(options, parallel_tool_calls=may_repeat)

        tools, deadline = [], Deadline()
        for function, kind in described:
            name, language = function["name"], None
            if allowed is None or name in allowed:
                limits.TOOL_SECONDS.check(deadline.spent)
                language = self._compile(name, kind)
            definition = {"type": "function", "function": function}
            tools.append(Tool(name, definition, language, self._vocabulary))
        return dataclasses.replace(options, tools=tuple(tools), tool_choice=choice)

    def _compile(self, name: str, kind: Any) -> Language:
        try:
            return language_of(self._compiler.compile(kind, self._style))
        except ConstraintError as error:
            raise ConstraintError(f"the parameters of {name!r}: {error}") from None

    @functools.cached_property
    def _style(self) -> JsonStyle:
        format, control = self._encoder.format.calls, self._encoder.control
        sequels = (control.names.split(text)[0] for text in (format.more or "", format.ending))
        return JsonStyle(syntax=format.syntax._replace(sequels=tuple(filter(None, sequels))))

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        plain, syntax = self._encoder.vocabulary, self._encoder.format.calls.syntax
        markup = self._encoder.control.found_in("\n".join(syntax.markup()))
        return MarkupVocabulary(plain, markup) if markup else plain

    @functools.cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._vocabulary, cached=2 * limits.TOOLS.most)


def _described(tool: Any) -> tuple[dict[str, Any], object]:
    """A tool as OpenAI describes a function, and the output type of its arguments."""
    if isinstance(tool, Mapping):
        given = tool.get("function", tool)
        if not isinstance(given, Mapping) or tool.get("type", "function") != "function":
            raise ValueError(f"only functions can be tools, not {tool!r:.80}")
        if unknown := given.keys() - _KEYS:
            raise ValueError(f"a tool has a name, a description and parameters, not {min(unknown)}")
        name, description = given.get("name"), given.get("description")
        schema = NO_PARAMETERS if given.get("parameters") is None else given["parameters"]
        kind = schema = {"type": "object", **schema} if isinstance(schema, Mapping) else {}
    elif callable(tool) and (found := json_type(tool)):
        name, kind = getattr(tool, "__name__", None), tool
        schema = {key: value for key, value in found.schema.items() if key != "title"}
        is_class = inspect.isclass(tool)
        description = schema.pop("description", None) if is_class else inspect.getdoc(tool)
    else:
        raise ValueError(f"a tool is a function, a class with fields or a dict, not {tool!r:.80}")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise ValueError(f"a tool's name is 1 to 64 letters, digits and _.-, not {name!r:.80}")
    if schema.get("type") != "object" and "$ref" not in schema:
        raise ValueError(f"the parameters of {name!r} must be a schema of the type 'object'")
    return {"name": name, "description": description or "", "parameters": schema}, kind

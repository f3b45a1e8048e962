"""A tool as it was given, read as a name, a description and the type of its arguments."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from outlines.types import CFG, Regex

from ...constraints.python_types.json_types import json_type
from ...constraints.schema.compiling import load_schema

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# The one argument of a custom tool.
INPUT = "input"
_TEXT_PARAMETERS = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
}
_KEYS = {"type", "name", "description", "parameters", "strict"}
_CUSTOM_KEYS = {"type", "name", "description", "format"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class Described(NamedTuple):
    """`function` is what the model is shown. A custom tool's text is of the type `content`."""

    function: dict[str, Any]
    arguments: Any
    content: Regex | CFG | None = None


def describe(tool: Any) -> Described:
    content = None
    if isinstance(tool, Mapping):
        kind = tool.get("type", "function")
        given = tool.get(kind, tool) if kind in ("function", "custom") else None
        if not isinstance(given, Mapping):
            raise ValueError(f"only functions and custom tools can be tools, not {tool!r:.80}")
        if unknown := given.keys() - (_CUSTOM_KEYS if kind == "custom" else _KEYS):
            raise ValueError(f"a tool has a name, a description and parameters, not {min(unknown)}")
        name, description = given.get("name"), given.get("description")
        schema = NO_PARAMETERS if given.get("parameters") in (None, []) else given["parameters"]
        if kind == "custom":
            content, rule = _content(given.get("format"))
            schema, description = _TEXT_PARAMETERS, "\n".join(filter(None, [description, rule]))
        if not isinstance(schema, Mapping):
            raise ValueError(f"the parameters of {name!r} must be a schema of the type 'object'")
        arguments = schema = {"type": "object", **_mended(load_schema(dict(schema)))}
    elif callable(tool) and (found := json_type(tool)):
        name, arguments = getattr(tool, "__name__", None), tool
        schema = {key: value for key, value in found.schema.items() if key != "title"}
        is_class = inspect.isclass(tool)
        description = schema.pop("description", None) if is_class else inspect.getdoc(tool)
    else:
        raise ValueError(f"a tool is a function, a class with fields or a dict, not {tool!r:.80}")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
        raise ValueError(f"a tool's name is 1 to 128 letters, digits and _.-, not {name!r:.80}")
    if schema.get("type") != "object" and "$ref" not in schema:
        raise ValueError(f"the parameters of {name!r} must be a schema of the type 'object'")
    function = {"name": name, "description": description or "", "parameters": schema}
    return Described(function, arguments, content)


def _content(format: object) -> tuple[Regex | CFG | None, str]:
    """The type of a custom tool's text, and the words that tell the model of it."""
    match format:
        case None | {"type": "text"}:
            return None, ""
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            return Regex(pattern), f"The {INPUT} must match this regex: {pattern}"
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            return CFG(grammar), f"The {INPUT} must follow this Lark grammar:\n{grammar}"
    raise ValueError(
        f"a custom tool's format is text, or a grammar in lark or regex, not {format!r:.80}"
    )


def _mended(schema: Any) -> Any:
    """Without the slips of tools' authors whose meaning is plain. A client cannot mend those."""
    if isinstance(schema, list):
        return list(map(_mended, schema))
    if not isinstance(schema, dict):
        return schema
    mended = {k: it for k, it in schema.items() if it is not None or k in ("const", "default")}
    if isinstance(kind := mended.get("type"), str):
        mended["type"] = _PYTHON_TYPES.get(kind, kind)
    # Draft 3 had `required` on the property. Lua and PHP have one empty table for {} and [].
    if isinstance(mended.get("required"), bool) or mended.get("required") == {}:
        del mended["required"]
    if mended.get("properties") == []:
        mended["properties"] = {}
    properties, listed = mended.get("properties"), mended.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list):
        members = {name: it for name, it in properties.items() if isinstance(it, dict)}
        flagged = [name for name, it in members.items() if it.get("required") is True]
        if flagged:
            mended["required"] = listed + [name for name in flagged if name not in listed]
    for key, value in mended.items():
        if key in _SCHEMAS:
            mended[key] = _mended(value)
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            mended[key] = {name: _mended(each) for name, each in value.items()}
    return mended

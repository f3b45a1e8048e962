"""Tools for a model whose template has no place for them: formats that it may know, and our words.

The wording was chosen with `benchmarks/tool_loops.py`.
"""

import itertools
import json
from collections.abc import Sequence

from .. import pictures
from ..tokens.notation import Syntax
from .messages import calls_as_text, calls_in
from .template import Message
from .tools import PLAIN, Calls, Definition, ToolFormat, with_instruction

_MIDDLE = ('", "arguments": ',)
# Its models have learnt first calls alone, and have never seen a result. Told to answer, they make
# no second call; asked again, they make the next call, or else repeat one.
_SMOLLM = ToolFormat(
    '<tool_call>[{"name": "', _MIDDLE, Syntax(), '}, {"name": "', "}]</tool_call>", is_prompted=True
)
KNOWN_FORMATS = {
    "plain": PLAIN,
    "hermes": ToolFormat(
        '<tool_call>\n{"name": "',
        _MIDDLE,
        Syntax(),
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
        is_prompted=True,
    ),
    "smollm": _SMOLLM,
}
# It names no format, so the model's answer shows the one that it has learnt.
SAMPLE_CHAT = [
    {
        "role": "system",
        "content": "You have these tools:\n"
        '<tools>[{"name": "get_weather", "parameters": {"city": "string"}}]</tools>\n'
        "Reply with a tool call.",
    },
    {"role": "user", "content": "Weather in Paris?"},
]
_LONGEST_REQUEST = 400  # characters, to be said again


def known_format(name: str) -> ToolFormat:
    if not isinstance(name, str) or name not in KNOWN_FORMATS:
        raise ValueError(f"tool_format must be one of {', '.join(KNOWN_FORMATS)}, not {name!r}")
    return KNOWN_FORMATS[name]


def tool_list(tools: Sequence[Definition]) -> str:
    described = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    return "\n".join(["You can call these functions:", *described])


def _instruction(tools: Sequence[Definition], format: ToolFormat, must_call: bool) -> str:
    """Under the words for a learnt format, a small model that has learnt none never calls."""
    if format == PLAIN:
        call = 'one line, written as {"name": ..., "arguments":{...}}'
        if must_call:
            return f"{tool_list(tools)}\nReply with a call: {call}."
        choice = f"To call a function, reply with {call}. If you need none, just answer."
        return f"{tool_list(tools)}\n{choice}"
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    listing = f"You have access to the following tools:\n<tools>{listed}</tools>"
    sample = format.written((("tool_name", '{"argument": "value"}'),))
    if must_call:
        return f"{listing}\n\nReply only with calls in this format:\n{sample}"
    return (
        f"{listing}\n\nIf a tool is needed, reply only with calls in this format:\n{sample}\n"
        "If no tool is needed, answer the user yourself in plain text."
    )


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Definition], format: ToolFormat, must_call: bool
) -> list[Message]:
    """`messages` with the tools, the calls and their results all in the text of ordinary turns."""
    *earlier, last = calls_as_text(messages, format)
    if messages[-1]["role"] == "tool":
        last = {**last, "content": f"{last['content']}\n\n{_after_results(messages, format)}"}
    return with_instruction([*earlier, last], _instruction(tools, format, must_call))


def _after_results(messages: Sequence[Message], format: ToolFormat) -> str:
    """To such a model, results are a new message of the user's. This leads back to the request."""
    if format != _SMOLLM:
        return "Tell me the answer in words, unless you need a different tool first."
    requests = [pictures.text_only(it["content"]) for it in messages if it["role"] == "user"]
    if not requests or not 0 < len(requests[-1]) <= _LONGEST_REQUEST:
        return "With this result, continue with my request."
    return f"With this result, continue: {requests[-1]}"


def answered_calls(messages: Sequence[Message], format: ToolFormat) -> tuple[Calls, ...]:
    """The turns of calls since the user spoke, the latest first, if the model repeats such."""
    loop = itertools.takewhile(lambda message: message["role"] != "user", reversed(messages))
    return tuple(filter(None, map(calls_in, loop))) if format == _SMOLLM else ()

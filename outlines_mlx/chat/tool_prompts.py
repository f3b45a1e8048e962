"""Tools for a model whose template has no place for them: formats that it may know, and our words.

The wording was chosen with `benchmarks/tool_loops.py`.
"""

import json
from collections.abc import Sequence

from ..tokens.notation import Syntax
from .messages import calls_as_text
from .single_turn import Loop
from .template import Message
from .tools import PLAIN, Definition, ToolFormat, with_instruction

_MIDDLE = ('", "arguments": ',)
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
    "smollm": ToolFormat(
        '<tool_call>[{"name": "',
        _MIDDLE,
        Syntax(),
        '}, {"name": "',
        "}]</tool_call>",
        is_prompted=True,
        is_single_turn=True,
    ),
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
# To such a model, results are a new message of the user's. This leads back to the request:
# with it, SmolLM2-360M's probability of another call falls from about 0.8 to 0.01.
_AFTER_RESULTS = "Tell me the answer in words, unless you need a different tool first."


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
    listed = json.dumps(list(tools), ensure_ascii=False)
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
    if format.is_single_turn:
        *earlier, last = Loop(messages).to_call(format)
    else:
        *earlier, last = calls_as_text(messages, format)
        if messages[-1]["role"] == "tool":
            last = {**last, "content": f"{last['content']}\n\n{_AFTER_RESULTS}"}
    return with_instruction([*earlier, last], _instruction(tools, format, must_call))

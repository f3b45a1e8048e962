"""The items of an `input`, as OpenAI's responses and decisions have them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ..questions import input_text
from .bodies import Body, Unused
from .contents import Content, content_of, picture
from .errors import ApiError
from .figures import Json

_TEXT_KEYS = dict.fromkeys(["input_text", "output_text", "reasoning_text", "text"], "text")
_TEXT_KEYS["refusal"] = "refusal"


def _joined(content: object) -> object:
    """Parts of text and of JSON as one text, between any pictures."""
    if not isinstance(content, list):
        return content
    texts: list[str | Json] = []
    for part in content:
        match part:
            case {"type": "input_json", "data": dict() | list() as data}:
                texts.append(input_text(data) if data else str(data))
            case {"type": str(kind)} if isinstance(part.get(_TEXT_KEYS.get(kind)), str):
                texts.append(part[_TEXT_KEYS[kind]])
            case {"type": "input_image"}:
                texts.append(picture(part))
            case _:
                raise ValueError(
                    f"expected a part of type input_text or input_json, not {part!r:.60}"
                )
    return content_of(texts, "\n")


Text = Annotated[str, BeforeValidator(_joined)]


class Item(Body):
    """A message, a tool call or its output."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Annotated[Content, BeforeValidator(_joined)] | None = None
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Annotated[Content, BeforeValidator(_joined)] | None = None
    id: Unused = None
    phase: Unused = None
    status: Unused = None

    def needed(self, field: str, param: str) -> Any:
        if (value := getattr(self, field)) is None:
            raise ApiError(f"{param}: an item of type {self.type!r} needs {field}", param)
        return value

    def message(self, param: str) -> dict[str, str]:
        """As a line of a transcript."""
        if self.type == "message":
            role, needed = str(self.role), "content" if self.role else "role"
        elif self.type.endswith("_output"):
            role, needed = f"result of call {self.call_id}", "output"
        else:
            name = ".".join(filter(None, [self.namespace, self.name]))
            role = f"assistant's call {self.call_id} of {name}"
            needed = "arguments" if self.type == "function_call" else "input"
        return {"role": role, "content": self.needed(needed, param)}

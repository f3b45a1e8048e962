"""A call of a tool, and what a stream says of an answer besides its tokens."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .ranking import Ranking, brief

if TYPE_CHECKING:
    from .completion import Completion
    from .fields import Field


@dataclass(frozen=True, repr=False)
class ToolCall:
    """`completion` has the arguments as JSON text, with the tokens that wrote them.

    `alternatives` ranks the tools that could have been called here, if there were several.
    """

    id: str = field(compare=False)
    name: str
    completion: Completion
    alternatives: Ranking | None

    @property
    def arguments(self) -> dict[str, Any]:
        """As JSON data. Raises `TruncatedError` if the call was cut short."""
        _ = self.completion.value
        return json.loads(self.completion.text, strict=False)

    @property
    def probability(self) -> float:
        """The share of this tool among the `alternatives`."""
        return (self.alternatives[self.name].probability or 0.0) if self.alternatives else 1.0

    @property
    def fields(self) -> dict[str, Field]:
        """The arguments by JSON Pointer, each with its confidence."""
        return self.completion.fields

    def __repr__(self) -> str:
        arguments = brief(self.completion.text)
        return f"ToolCall({self.name!r}, {arguments}, probability={self.probability:.3f})"


class Thought(NamedTuple):
    """In a stream: the next piece of the reasoning."""

    text: str


class CallStart(NamedTuple):
    """In a stream: the tokens that follow are the arguments of this call."""

    id: str
    name: str

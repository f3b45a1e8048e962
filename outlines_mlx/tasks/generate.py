"""Writing text, a value of an output type, or calls of tools."""

from typing import Any

from ..chat.prompts import Prompt
from ..chat.tool_prompts import KNOWN_FORMATS
from ..engine.protocol import Policy, Progress
from ..options import CompleteOptions
from ..origins import Settings
from ..policies.generate import generate
from ..results import Completion
from .base import Task


class Generate(Task[Completion]):
    accepts = CompleteOptions
    is_constrained = False

    @property
    def settings(self) -> Settings:
        """A format that the user has chosen is not told by the model or its template."""
        chosen = self.model._encoder.format.tools if self.options.tools else None
        names = {format: name for name, format in KNOWN_FORMATS.items()}
        return super().settings | ({"tool format": names[chosen]} if chosen in names else {})

    def policy(self, prompt: Prompt, progress: Progress, /, **own: Any) -> Policy[Completion]:
        for processor in self.options.logits_processors:
            if hasattr(processor, "reset"):
                processor.reset()
        return (yield from generate(self.context(prompt, progress, **own), self.language))

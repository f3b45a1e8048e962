"""Writing text, a value of an output type, or calls of tools."""

from typing import Any

from ..chat.prompts import Prompt
from ..engine.protocol import Policy, Progress
from ..options import CompleteOptions
from ..policies.generate import generate
from ..results import Completion
from .base import Task


class Generate(Task[Completion]):
    accepts = CompleteOptions
    is_constrained = False

    def policy(self, prompt: Prompt, progress: Progress, /, **own: Any) -> Policy[Completion]:
        for processor in self.options.logits_processors:
            if hasattr(processor, "reset"):
                processor.reset()
        return (yield from generate(self.context(prompt, progress, **own), self.language))

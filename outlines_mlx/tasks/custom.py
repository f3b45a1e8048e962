"""A user's own policy, on each prompt."""

from typing import Any

from ..chat.prompts import Prompt
from ..engine.protocol import Policy, Progress, Result
from ..policies.custom import CustomPolicy, run_custom
from ..runtime import Runtime
from .base import Task


class RunPolicy(Task[Result]):
    def __init__(self, model: Runtime, custom: CustomPolicy[Result], **given: Any) -> None:
        super().__init__(model, **given)
        self._custom = custom

    def policy(self, prompt: Prompt, progress: Progress, /) -> Policy[Result]:
        return (yield from run_custom(self.context(prompt, progress), self._custom))

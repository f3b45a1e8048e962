"""The likelihood of given texts, each on its own or as the answer to its `prompt`."""

import dataclasses
import functools
from typing import Any

from ..chat.prompts import Prompt
from ..engine.protocol import Policy, Progress
from ..options import PromptLike, ScoreOptions, TextLike
from ..origins import Settings
from ..policies.score import score, score_record
from ..results import Completion
from .base import Task
from .checks import check_options


class Score(Task[Completion]):
    accepts = ScoreOptions

    def check(self) -> None:
        # Here `end` is not about choices.
        options, language = dataclasses.replace(self.options, end=None), self.language
        check_options(options, language, self.model._encoder)
        if language and not (language.is_json or language.is_quote):
            raise ValueError("output_type gives a scored text its fields, so it must be JSON")

    @functools.cached_property
    def origin(self) -> Settings:
        """A scored record looks like a written one, but no mask has shaped its probabilities."""
        return super().origin | {"task": "score"}

    def encode(self, row: TextLike) -> TextLike:
        return row  # It is tokenised together with its prompt.

    def policy(
        self, text: TextLike, progress: Progress, /, prompt: PromptLike | None = None, **own: Any
    ) -> Policy[Completion]:
        before = Prompt([]) if prompt is None else self.model._encoder.encode(prompt, self.options)
        ctx = self.context(before, progress, **own)
        if self.language:
            return (yield from score_record(ctx, text, self.language))
        return (yield from score(ctx, text))

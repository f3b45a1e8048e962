"""Ranking given choices, and searching an output type for its likeliest values."""

import functools
from typing import Any

from outlines.types import Regex

from ..chat.prompts import Prompt
from ..constraints.constraint import Constraint
from ..constraints.output_types import OutputType
from ..engine.protocol import Policy, Progress, Request
from ..options import RankOptions, SearchOptions, is_integer
from ..origins import Settings
from ..policies.context import pause_before_ranking
from ..policies.generate import think
from ..policies.rank import rank
from ..policies.search import search
from ..results import Ranking
from ..runtime import Runtime
from .base import Task

_ANY_TEXT = Regex("(?s).*")


class Rank(Task[Ranking]):
    accepts = RankOptions

    def __init__(self, model: Runtime, choices: OutputType, **given: Any) -> None:
        super().__init__(model, model._compiler.compile_choices(choices), **given)

    def policy(self, prompt: Prompt, progress: Progress, /) -> Policy[Ranking]:
        assert self.language is not None
        ctx = yield from think(self.context(prompt, progress))
        yield from pause_before_ranking(self.language)
        return (yield from rank(ctx, self.language, self.options.k))


class RankEach(Task[Ranking]):
    """Each row brings its `choices`, and is ranked as `Rank` would."""

    accepts = RankOptions

    def __init__(self, model: Runtime, **given: Any) -> None:
        super().__init__(model, **given)

        @functools.lru_cache(16)
        def task_for(choices: Constraint) -> Rank:
            return Rank(model, choices, **given)

        self._task_for = task_for

    def check(self) -> None:
        self.model._encoder.check_options(self.options)

    def setup(self) -> list[Request]:
        return []  # A prior depends on the choices.

    def policy(self, prompt: Prompt, progress: Progress, /, choices: Any = ()) -> Policy[Ranking]:
        task = self._task_for(self.model._compiler.compile_choices(choices))
        for request in task.setup():
            yield from request(Progress())
        return (yield from task.policy(prompt, progress))


class Search(Task[Ranking]):
    accepts = SearchOptions

    def __init__(
        self, model: Runtime, output_type: OutputType | None, k: int, **given: Any
    ) -> None:
        if not is_integer(k) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, not {k!r}")
        super().__init__(model, _ANY_TEXT if output_type is None else output_type, **given)
        self._k = k

    @property
    def settings(self) -> Settings:
        return super().settings | {"k": self._k}

    def policy(self, prompt: Prompt, progress: Progress, /) -> Policy[Ranking]:
        assert self.language is not None
        return (yield from search(self.context(prompt, progress), self.language, self._k))

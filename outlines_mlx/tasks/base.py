"""What every task has: checked options, a compiled type, settings, and a request for each row."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

from ..chat.prompts import Prompt
from ..constraints.constraint import Language, language_of
from ..constraints.output_types import OutputType
from ..engine.protocol import Policy, Progress, Request, Result
from ..options import DEFAULT_THINKING_BUDGET, Options, PromptOptions
from ..origins import Settings, of_row, origin_from
from ..policies.context import RequestContext, pause_before_ranking
from ..policies.generate import think
from ..policies.priors import mean_scores
from ..policies.rank import rank
from ..runtime import Runtime
from .checks import check_options


class Task(abc.ABC, Generic[Result]):
    """An argument that is bad for all rows raises here; a row's own error fails that row alone.

    A subclass names the options that it `accepts`, and writes `policy`.
    """

    accepts: ClassVar[type] = PromptOptions
    # Whether the answer is constrained even without an output type.
    is_constrained: ClassVar[bool] = True

    def __init__(self, model: Runtime, output_type: OutputType | None = None, **given: Any) -> None:
        self.model = model
        options = self._parse(given)
        self.language: Language | None = None
        if output_type is not None:
            self.language = language_of(model._compiler.compile(output_type))
        self.options = model._toolbox.prepare(options)
        self.check()
        self._prior_scores: dict[str, float] | None = None

    def _parse(self, given: Mapping[str, Any]) -> Options:
        """Turning on the template's own switch asks for reasoning, as `thinking` does."""
        options, format = Options.parse(given, self.accepts), self.model._encoder.format
        is_switched_on = format.switch.position(options.template_kwargs) and format.reasoning
        if not is_switched_on or options.thinking or "thinking" not in self.accepts.__annotations__:
            return options
        if given.get("thinking") is not None:
            raise ValueError("thinking is off, but template_kwargs switch it on")
        return dataclasses.replace(options, thinking=DEFAULT_THINKING_BUDGET)

    def check(self) -> None:
        check_options(self.options, self.language, self.model._encoder)

    @property
    def settings(self) -> Settings:
        """JSON data that says what decides the results. Options at their defaults are left out."""
        encoder, language, options = self.model._encoder, self.language, self.options.changed()
        if options.get("chat") is encoder.template.exists:
            del options["chat"]
        if self.options.rank_fields or not (self.options.tools or (language and language.is_json)):
            options.pop("rank_fields", None)
        of_type = language.settings if language else {}
        return {"task": type(self).__name__.lower(), **encoder.origin, **of_type, **options}

    @functools.cached_property
    def origin(self) -> Settings:
        """What each result carries, so that a calibration can refuse those of another task."""
        return origin_from(self.settings)

    @property
    def is_serial(self) -> bool:
        """Whether rows must take turns, as they do with a logits processor that keeps state."""
        return any(hasattr(each, "reset") for each in self.options.logits_processors)

    def setup(self) -> list[Request]:
        """What has yet to run before any row: the scoring of a content-free prior."""
        prior = self.options.prior
        if prior is None or isinstance(prior, Mapping) or self._prior_scores:
            return []
        return [functools.partial(self._score_prior, self.encode(prior))]

    def _score_prior(self, prompt: Prompt, progress: Progress) -> Policy[None]:
        assert self.language is not None
        ctx = self.context(prompt, progress)
        plain = dataclasses.replace(ctx.options, prior=None, top_logprobs=0)
        ctx = yield from think(dataclasses.replace(ctx, options=plain))
        yield from pause_before_ranking(self.language)
        self._prior_scores = mean_scores([(yield from rank(ctx, self.language))])

    def encode(self, row: Any) -> Any:
        """A row as `policy` takes it. This needs no forward pass, and any thread may call it."""
        is_constrained = self.is_constrained or self.language is not None
        return self.model._encoder.encode(row, self.options, is_constrained)

    @abc.abstractmethod
    def policy(self, encoded: Any, progress: Progress, /) -> Policy[Result]:
        """The generator that gives one row's result. It may take that row's own keywords."""

    def request(self, row: Any, **own: Any) -> Request:
        """Nothing is tokenised until the job starts, so a bad row fails alone."""

        def start(progress: Progress) -> Policy[Result]:
            return (yield from self.policy(self.encode(row), progress, **own))

        return start

    def context(self, prompt: Prompt, progress: Progress, **own: Any) -> RequestContext:
        """For the policies. `own` has the row's `source` and `sample`, and whether it `streams`."""
        options = self.options
        if self._prior_scores:
            options = dataclasses.replace(options, prior=self._prior_scores)
        if "source" in own:
            options = dataclasses.replace(options, source=own.pop("source"))
        encoder, origin = self.model._encoder, self.origin
        if self.language and prompt.tokens:
            content = encoder.show(prompt) if prompt.content is None else prompt.content
            origin = origin | of_row(prompt.tokens, content)
        return RequestContext.begin(encoder, prompt, options, progress, origin=origin, **own)

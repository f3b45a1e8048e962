"""The task behind a reply's choices: score the prompt, think, and write or rank."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..chat.prompts import Prompt
from ..constraints.constraint import Constraint
from ..engine.protocol import Policy, Progress
from ..options import CompleteOptions
from ..policies.context import RequestContext, pause_before_ranking
from ..policies.generate import generate, think
from ..policies.rank import pick, rank
from ..results import Completion, Ranking, Token, ToolCall
from ..results.calls import CallStart, Thought
from ..tasks import Score, Task
from .backend import Backend
from .figures import Json, call_confidences, confidences
from .learnt import Verdict


class SentPrompt(NamedTuple):
    """A prompt as it is fed, and as it is echoed and scored."""

    encoded: Prompt
    given: str | list[int]


@dataclass(frozen=True)
class Opening:
    """What is known of an answer before its first token."""

    echo: str
    prompt_tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Output:
    """One that has a `ranking` was picked whole, and its tokens were not streamed."""

    opening: Opening
    completion: Completion
    ranking: Ranking | None
    # What a served calibration makes of the ranking, or of the fields.
    verdict: Verdict | None

    @property
    def reasoning_tokens(self) -> int:
        completion = self.completion
        calls = sum(call.completion.usage.completion_tokens for call in completion.tool_calls)
        return completion.usage.completion_tokens - len(completion.tokens) - calls

    def figures(self) -> Json:
        """Its confidences, for a format that has them all in one place."""
        completion, calls = self.completion, self.completion.tool_calls
        figures: Json = {}
        if completion.call_probability is not None:
            figures["call_probability"] = completion.call_probability
        if not calls:
            return figures | confidences(completion, self.ranking, self.verdict)
        figures["calls"] = [{"id": it.id, "name": it.name} | call_confidences(it) for it in calls]
        return figures | confidences(calls[0].completion, calls[0].alternatives)

    def replay(self) -> Iterator["Event"]:
        """The stream that would have led to this."""
        completion = self.completion
        yield self.opening
        if completion.reasoning is not None:
            yield Thought(completion.reasoning)
        yield from completion.tokens
        for call in completion.tool_calls:
            yield CallStart(call.id, call.name)
            yield from call.completion.tokens
            yield call
        yield self


# What a choice's stream is made from, in this order. The tokens of a call follow its start.
Event = Opening | Thought | Token | CallStart | ToolCall | Output


class Respond(Task[list[Output]]):
    """`limit` counts reasoning too, and may be 0. With `prompt_top` the prompt is scored."""

    accepts = CompleteOptions
    is_constrained = False

    def __init__(
        self,
        backend: Backend,
        constraint: Constraint | None,
        limit: int,
        prompt_top: int | None,
        echoes: bool,
        streams: bool,
        **given: Any,
    ) -> None:
        super().__init__(backend.model, constraint, **given)
        self.limit, self.prompt_top = limit, prompt_top
        self.is_calibrated = backend.learnt.options_for(self.language) is not None
        self._backend, self._echoes, self._streams = backend, echoes, streams

    @property
    def is_ranked(self) -> bool:
        return bool(self.language and self.language.choices and not self.options.tools)

    @property
    def shares_ranking(self) -> bool:
        """Whether one ranking serves every sample. Those that reason first each have their own."""
        return self.is_ranked and not self.options.thinking

    def policy(
        self, prompt: SentPrompt, progress: Progress, /, samples: range = range(1)
    ) -> Policy[list[Output]]:
        """`samples` holds one, unless they share a ranking."""
        opening = yield from self._opening(prompt.given, progress)
        if self._streams:
            progress.stream.append(opening)
        ctx = self.context(prompt.encoded, progress, sample=samples[0], streams=self._streams)
        ctx = yield from think(self._after(ctx, self.options.thinking or 0))
        # The markup that closes the reasoning is fed whatever the limit, and not counted past it.
        ctx = dataclasses.replace(ctx, reasoning_tokens=min(ctx.reasoning_tokens, self.limit))
        ctx, language = self._after(ctx, ctx.reasoning_tokens), self.language
        if not (language and self.is_ranked):
            completion = yield from generate(ctx, language)
            return [Output(opening, completion, None, self._verdict(completion))]
        yield from pause_before_ranking(language)
        ranking = yield from rank(ctx, language)
        picks = (dataclasses.replace(ctx, sample=it, streams=False) for it in samples)
        judged = self._verdict(ranking)
        return [Output(opening, pick(it, ranking, language), ranking, judged) for it in picks]

    def _verdict(self, result: Ranking | Completion) -> Verdict | None:
        return self._backend.learnt.verdict(result, self.options) if self.is_calibrated else None

    def _after(self, ctx: RequestContext, reasoning_tokens: int) -> RequestContext:
        options = dataclasses.replace(ctx.options, max_tokens=max(0, self.limit - reasoning_tokens))
        return dataclasses.replace(ctx, options=options)

    def _opening(self, given: str | list[int], progress: Progress) -> Policy[Opening]:
        if self.prompt_top is None:
            return Opening(self._backend.spell(given) if self._echoes else "", ())
        score = Score(self.model, top_logprobs=self.prompt_top)
        tokens = (yield from score.policy(given, progress)).tokens
        if not tokens or tokens[0].logprob is not None:
            (bos,) = self._backend.encoder.start  # The library leaves out a BOS that it has added.
            tokens = Token(bos, b"", "", 0, None, None, None, None, False, ()), *tokens
        return Opening("".join(token.text for token in tokens) if self._echoes else "", tokens)

"""The policy behind a reply's choices: score the prompt, think, and write or rank."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .. import results
from ..chat.prompts import Prompt
from ..constraints.constraint import Language
from ..engine.protocol import Policy, Progress
from ..options import Options
from ..policies.generate import generate, think
from ..policies.priors import mean_scores
from ..policies.rank import pick, rank
from ..policies.task import Task, pause_before_ranking
from ..results import Completion, Ranking, Token, ToolCall
from ..results.calls import CallStart, Thought
from .backend import Backend


@dataclass(frozen=True)
class Question:
    """One prompt with all that is asked of it, tokenised and compiled."""

    prompt: Prompt
    options: Options
    language: Language | None = None
    # The prompt as it was sent, and how many alternatives to list if it is to be scored.
    given: str | list[int] = ""
    prompt_top: int | None = None
    echo: bool = False
    streams: bool = False
    # The content-free prompt whose scores are the prior.
    prior: Prompt | None = None

    @property
    def is_ranked(self) -> bool:
        return bool(self.language and self.language.choices and not self.options.tools)

    @property
    def shares_ranking(self) -> bool:
        """Whether one ranking serves every sample. Those that reason first each have their own."""
        return self.is_ranked and not self.prompt.is_thinking


@dataclass(frozen=True)
class Opening:
    """What is known of an answer before its first token."""

    echo: str
    prompt_tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Answer:
    """One that has a `ranking` was picked whole, and its tokens were not streamed."""

    opening: Opening
    completion: Completion
    ranking: Ranking | None
    # What a served calibration makes of the ranking, or of the fields.
    verdicts: Mapping[str, results.Answer]

    @property
    def reasoning_tokens(self) -> int:
        completion = self.completion
        parts = [completion, *(call.completion for call in completion.tool_calls)]
        return completion.usage.completion_tokens - sum(len(part.tokens) for part in parts)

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
Event = Opening | Thought | Token | CallStart | ToolCall | Answer


def answer(
    backend: Backend, question: Question, samples: range, progress: Progress
) -> Policy[list[Answer]]:
    """`samples` holds one, unless they share a ranking."""
    task = Task.begin(backend.encoder, question.prompt, question.options, progress)
    task = dataclasses.replace(task, sample=samples[0], streams=question.streams)
    given, language = question.given, question.language
    echo, scored = "", tuple[Token, ...]()
    if question.prompt_top is not None:
        scored = yield from backend.score(given, question.prompt_top, progress)
        echo = "".join(token.text for token in scored)
    elif question.echo:
        echo = given if isinstance(given, str) else backend.spell(given)
    opening = Opening(echo if question.echo else "", scored)
    if question.streams:
        progress.stream.append(opening)

    if language and question.prior:
        task = yield from _with_prior(task, language, question.prior)
    task = yield from _think(task)
    if not (language and question.is_ranked):
        completion = yield from generate(task, language)
        return [Answer(opening, completion, None, backend.learnt.verdicts(completion))]
    yield from pause_before_ranking(language)
    ranking = yield from rank(task, language)
    verdicts = backend.learnt.verdicts(ranking)
    fields = {"": ranking} if task.options.ranks_fields and language.is_json else {}
    picks = (pick(dataclasses.replace(task, sample=it, streams=False), ranking) for it in samples)
    return [
        Answer(opening, dataclasses.replace(it, _field_rankings=fields), ranking, verdicts)
        for it in picks
    ]


def _with_prior(task: Task, language: Language, prompt: Prompt) -> Policy[Task]:
    yield from pause_before_ranking(language)
    plain = dataclasses.replace(task.options, prior=None, top_logprobs=0)
    ranking = yield from rank(dataclasses.replace(task, prompt=prompt, options=plain), language)
    options = dataclasses.replace(task.options, prior=mean_scores([ranking]))
    return dataclasses.replace(task, options=options)


def _think(task: Task) -> Policy[Task]:
    """A request's token limit covers reasoning, whereas the library's is for the answer alone."""
    options = task.options

    def after(task: Task, reasoning_tokens: int) -> Task:
        left = max(0, options.max_tokens - reasoning_tokens)
        return dataclasses.replace(task, options=dataclasses.replace(options, max_tokens=left))

    task = yield from think(after(task, options.thinking or 0))
    return after(task, task.reasoning_tokens)

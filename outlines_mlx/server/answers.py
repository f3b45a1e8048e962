"""The policy behind a reply's choices: score the prompt, think, pick a function, write."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..chat.prompts import Prompt
from ..constraints.constraint import Language
from ..engine.protocol import Policy, Progress
from ..options import Options
from ..policies.generate import generate, think
from ..policies.rank import pick, rank
from ..policies.task import Task
from ..results import Completion, Ranking, Token
from .backend import Backend
from .tools import begin_call


@dataclass(frozen=True)
class Question:
    """One prompt with all that is asked of it, tokenised and compiled."""

    prompt: Prompt
    options: Options
    language: Language | None = None
    # By name, the arguments of each function of which the answer must call one.
    functions: Mapping[str, Language] = field(default_factory=dict)
    # The prompt as it was sent, and how many alternatives to list if it is to be scored.
    given: str | list[int] = ""
    prompt_top: int | None = None
    echo: bool = False
    streams: bool = False

    @property
    def is_ranked(self) -> bool:
        return bool(self.language and self.language.choices)

    @property
    def shares_ranking(self) -> bool:
        """Whether one ranking serves every sample. Those that reason first each have their own."""
        return self.is_ranked and not self.prompt.is_thinking


@dataclass(frozen=True)
class Opening:
    """What is known of an answer before its first token."""

    echo: str
    prompt_tokens: tuple[Token, ...]
    reasoning: str | None
    function: str | None


@dataclass(frozen=True)
class Answer:
    opening: Opening
    completion: Completion
    ranking: Ranking | None


# What a choice's stream is made from, in this order.
Event = Opening | Token | Answer


def answer(
    backend: Backend, question: Question, samples: range, progress: Progress
) -> Policy[list[Answer]]:
    """`samples` holds one, unless they share a ranking.

    An answer that is written token by token streams its `Opening` and then its tokens.
    """
    task = Task.begin(backend.encoder, question.prompt, question.options, progress)
    given = question.given
    echo = given if isinstance(given, str) else backend.spell(given)
    scored: tuple[Token, ...] = ()
    if question.prompt_top is not None:
        scored = yield from backend.score(given, question.prompt_top, progress)
        echo = "".join(token.text for token in scored)

    task = yield from _think(dataclasses.replace(task, sample=samples[0]))
    language, function, ranking = question.language, None, None
    if question.functions:
        task, function, ranking = yield from begin_call(task, question.functions)
        language = question.functions[function]
    opening = Opening(echo if question.echo else "", scored, task.reasoning, function)

    if language and question.is_ranked:
        ranking = yield from rank(task, language)
        picks = [pick(dataclasses.replace(task, sample=each), ranking) for each in samples]
        return [Answer(opening, completion, ranking) for completion in picks]
    if question.streams:
        progress.stream.append(opening)
    completion = yield from generate(dataclasses.replace(task, streams=question.streams), language)
    return [Answer(opening, completion, ranking)]


def _think(task: Task) -> Policy[Task]:
    """A request's token limit covers reasoning, whereas the library's is for the answer alone."""
    options = task.options

    def after(task: Task, reasoning_tokens: int) -> Task:
        left = max(0, options.max_tokens - reasoning_tokens)
        return dataclasses.replace(task, options=dataclasses.replace(options, max_tokens=left))

    task = yield from think(after(task, options.thinking or 0))
    return after(task, task.reasoning_tokens)

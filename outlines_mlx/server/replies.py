"""What the formats that generate share: a request's jobs, and the events that they give."""

import abc
import functools
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from ..engine.protocol import Request
from ..engine.worker import Finished, OutputQueue
from . import limits
from .answers import Event, Output, Respond, SentPrompt
from .backend import Backend
from .bodies import Generation
from .errors import ApiError, blaming
from .figures import Json

_CHARACTERS_PER_TOKEN = 4


class WireFormat(Generation, abc.ABC):
    """A request's body, which knows what to ask the model and how to write the reply."""

    @abc.abstractmethod
    def prepare(self, backend: Backend) -> tuple[Respond, list[SentPrompt]]: ...

    @abc.abstractmethod
    def reply(self, backend: Backend) -> "Reply": ...

    @property
    @abc.abstractmethod
    def lists_logprobs(self) -> bool: ...


class Usage(NamedTuple):
    read: int
    cached: int
    written: int
    reasoning: int


class Reply(abc.ABC):
    """Making one tokenises and compiles. Run its `setup` and `requests`, and read the outputs."""

    def __init__(self, backend: Backend, body: WireFormat) -> None:
        task, prompts = body.prepare(backend)
        with blaming("prior"):
            self.setup = task.setup()
        self._prompt_lengths = [len(each.encoded.tokens) for each in prompts]
        # How many log-probabilities it may come to hold.
        self.size = sum(_size(task, length, body) for length in self._prompt_lengths)
        if self.size > limits.SCORES_PER_REQUEST:
            raise ApiError(
                f"the request asks for up to {self.size:,} log-probabilities, past the limit of "
                f"{limits.SCORES_PER_REQUEST:,}; ask for fewer prompts, samples, tokens, "
                "alternatives or choices",
                code="too_many_logprobs",
            )
        self.answers: dict[int, Output] = {}
        self._samples = body.n
        self._choices_per_job = size = body.n if task.shares_ranking else 1
        self._streams = body.stream
        self.requests: list[Request] = [
            functools.partial(task.policy, prompt, samples=range(first, first + size))
            for prompt in prompts
            for first in range(0, body.n, size)
        ]

    async def events(self, outputs: OutputQueue) -> AsyncIterator[tuple[int, Event]]:
        """Each with the index of its choice."""
        size = self._choices_per_job
        while outputs.unfinished:
            job, item = await outputs.get()
            given = item.result if isinstance(item, Finished) else [item] * size
            for index, event in enumerate(given, job * size):
                if isinstance(event, Output):
                    self.answers[index] = event
                    for token in event.completion.tokens if event.ranking and self._streams else ():
                        yield index, token
                yield index, event

    def usage(self) -> Usage:
        answers = [answer for _, answer in sorted(self.answers.items())]
        # A prompt counts once, however many samples it has.
        firsts = zip(answers[:: self._samples], self._prompt_lengths, strict=True)
        return Usage(
            sum(self._prompt_lengths),
            sum(min(first.completion.usage.cached_tokens, length) for first, length in firsts),
            sum(each.completion.usage.completion_tokens for each in answers),
            sum(each.reasoning_tokens for each in answers),
        )

    @abc.abstractmethod
    def whole(self) -> Json:
        """The body of a reply that is not streamed, once all `events` have been read."""

    @abc.abstractmethod
    def streamed(self, index: int, event: Event) -> bytes:
        """What a stream sends for one of the `events`. It may be nothing."""

    @abc.abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that has failed."""


def _size(task: Respond, length: int, body: WireFormat) -> int:
    """For a prompt of `length` tokens."""
    size = 0 if task.prompt_top is None else body.n * length * (1 + task.prompt_top)
    choices: Iterable[str] = task.language.choices if task.language else ()
    tokens = sum(map(len, choices)) // _CHARACTERS_PER_TOKEN
    tokens *= 1 if task.shares_ranking else body.n
    if body.lists_logprobs and not task.is_ranked:
        context_length = task.model.context_length
        tokens += body.n * min(
            task.limit, context_length - length if context_length else task.limit
        )
    return size + tokens * (1 + task.options.top_logprobs)

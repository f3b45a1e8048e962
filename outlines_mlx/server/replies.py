"""What the wire formats share: a request's jobs, and the reply that their events add up to."""

import abc
import functools
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, ClassVar

from ..engine.protocol import Request
from ..results import Alternative, Token
from .answers import Answer, Event, Opening, Question, answer
from .backend import Backend
from .bodies import Generation
from .worker import Feed, Finished

Json = dict[str, Any]

# JSON has no infinity. This is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0


class ChoiceWriter(abc.ABC):
    """One choice of a reply in a wire format: `whole`, or streamed as `first`, `token`s, `last`."""

    @abc.abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abc.abstractmethod
    def first(self, opening: Opening) -> Json | None: ...

    @abc.abstractmethod
    def token(self, token: Token) -> Json: ...

    @abc.abstractmethod
    def last(self, answer: Answer) -> Json: ...


class WireFormat(Generation, abc.ABC):
    """A request's body, which knows what to ask the model and how to write the reply."""

    id_prefix: ClassVar[str]
    # The reply's `object` field, whole and streamed.
    objects: ClassVar[tuple[str, str]]

    @abc.abstractmethod
    def questions(self, backend: Backend) -> list[Question]: ...

    @abc.abstractmethod
    def writer(self) -> ChoiceWriter: ...

    def beside_choices(self, first: Answer) -> Json:
        """More fields for the top level of a whole reply."""
        return {}


class Reply:
    """Making one tokenises and compiles. Run its `requests`, then read their feed through it."""

    def __init__(self, backend: Backend, body: WireFormat, name: str) -> None:
        self._body, questions = body, body.questions(backend)
        self._writers = [body.writer() for _ in range(body.choice_count)]
        self._tokens_sent: dict[int, int] = {}  # By choice, once it has begun.
        self._head = {
            "id": f"{body.id_prefix}-{secrets.token_hex(12)}",
            "object": body.objects[body.stream],
            "created": int(time.time()),
            "model": name,
        }
        self._prompt_lengths = [len(question.prompt.tokens) for question in questions]
        self._answers: dict[int, Answer] = {}
        self._choices_per_job = size = body.n if questions[0].shares_ranking else 1
        self.requests: list[Request] = [
            functools.partial(answer, backend, question, range(first, first + size))
            for question in questions
            for first in range(0, body.n, size)
        ]

    async def _events(self, feed: Feed) -> AsyncIterator[tuple[int, Event]]:
        while len(self._answers) < len(self._writers):
            job, item = await feed.get()
            events = item.result if isinstance(item, Finished) else [item]
            for index, event in enumerate(events, job * self._choices_per_job):
                if isinstance(event, Answer):
                    self._answers[index] = event
                yield index, event

    async def chunks(self, feed: Feed) -> AsyncIterator[Json]:
        reports_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if reports_usage else {})
        async for index, event in _begun_in_order(self._events(feed)):
            blank = {"index": index, "logprobs": None, "finish_reason": None}
            for piece in filter(None, self._pieces(index, event)):
                yield head | {"choices": [blank | piece]}
        if reports_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _pieces(self, index: int, event: Event) -> Iterator[Json | None]:
        writer = self._writers[index]
        if isinstance(event, Opening):
            self._tokens_sent[index] = 0
            yield writer.first(event)
        elif isinstance(event, Token):
            self._tokens_sent[index] += 1
            yield writer.token(event)
        else:
            if index not in self._tokens_sent:  # A ranked answer arrives all at once.
                yield writer.first(event.opening)
            yield from map(writer.token, event.completion.tokens[self._tokens_sent.get(index, 0) :])
            yield writer.last(event) | _outcome(event)

    async def wait(self, feed: Feed) -> None:
        async for _ in self._events(feed):
            pass

    def whole(self) -> Json:
        """The body of a reply that is not streamed, after `wait`."""
        choices = [
            {"index": index} | self._writers[index].whole(answer) | _outcome(answer)
            for index, answer in sorted(self._answers.items())
        ]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        return whole | self._body.beside_choices(self._answers[0])

    def _usage(self) -> Json:
        completions = [self._answers[index].completion for index in range(len(self._writers))]
        written = sum(each.usage.completion_tokens for each in completions)
        read = sum(self._prompt_lengths)
        # A prompt counts once, however many samples it has. The cache may hold the start of a call
        # too, which is no part of it.
        firsts = zip(completions[:: self._body.n], self._prompt_lengths, strict=True)
        cached = sum(min(first.usage.cached_tokens, length) for first, length in firsts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": written - sum(len(each.tokens) for each in completions)
            },
        }


async def _begun_in_order(
    events: AsyncIterator[tuple[int, Event]],
) -> AsyncIterator[tuple[int, Event]]:
    """Holds a choice back until those before it have begun, as openai's stream helper requires."""
    held: dict[int, list[Event]] = {}
    begun = 0
    async for index, event in events:
        if index < begun:
            yield index, event
            continue
        held.setdefault(index, []).append(event)
        while begun in held:
            for each in held.pop(begun):
                yield begun, each
            begun += 1


def _outcome(answer: Answer) -> Json:
    completion = answer.completion
    has_called = answer.opening.function and not completion.truncated
    outcome: Json = {
        "finish_reason": "tool_calls" if has_called else completion.finish_reason,
        "stop_reason": completion.stop_string,
    }
    if ranking := answer.ranking:
        candidates = [
            {"text": each.text, "probability": each.probability, "logprob": finite(each.logprob)}
            for each in ranking
        ]
        outcome["ranking"] = {"candidates": candidates, "coverage": ranking.coverage}
    return outcome


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def shown(token: Token | Alternative) -> str:
    """A token on its own. One that is not whole characters is written as OpenAI writes it."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def prompt_logprobs(tokens: Sequence[Token], top: int | None) -> Json:
    """vLLM's fields: for each position, the prompt's own token and then the best `top`, by id."""
    if top is None:
        return {}

    def position(token: Token) -> Json:
        ranked: list[tuple[int | None, Token | Alternative]] = [(token.rank, token)]
        ranked += enumerate(token.alternatives[:top], 1)
        listed: Json = {}
        for rank, each in ranked:
            scores = {"logprob": finite(each.logprob), "rank": rank, "decoded_token": shown(each)}
            listed.setdefault(str(each.id), scores)
        return listed

    return {
        "prompt_logprobs": [None if token.logprob is None else position(token) for token in tokens],
        "prompt_token_ids": [token.id for token in tokens],
    }

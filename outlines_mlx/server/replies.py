"""A request's jobs, and the reply that their events add up to."""

import functools
import secrets
import time
from collections.abc import AsyncIterator, Sequence

from ..engine.protocol import Request
from .answers import Answer, Event, answer
from .backend import Backend
from .bodies import ChatBody, CompletionBody
from .choices import ChatChoice, Choice, TextChoice
from .logprobs import Json, prompt_logprobs
from .questions import chat_questions, completion_questions
from .worker import Feed, Finished


class Reply:
    """Making one tokenises and compiles. Run its `requests`, then read their feed through it."""

    def __init__(self, backend: Backend, body: ChatBody | CompletionBody, name: str) -> None:
        self._body = body
        indices = range(body.choice_count)
        self._choices: Sequence[Choice]
        if isinstance(body, ChatBody):
            questions = chat_questions(backend, body)
            self._choices = [ChatChoice(index, body) for index in indices]
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            questions = completion_questions(backend, body)
            self._choices = [TextChoice(index, body) for index in indices]
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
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
        while len(self._answers) < len(self._choices):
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
            for piece in self._choices[index].pieces(event):
                yield head | {"choices": [piece]}
        if reports_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def wait(self, feed: Feed) -> None:
        async for _ in self._events(feed):
            pass

    def whole(self) -> Json:
        """The body of a reply that is not streamed, after `wait`."""
        body = self._body
        choices = [choice.whole(self._answers[i]) for i, choice in enumerate(self._choices)]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        if isinstance(body, ChatBody) and body.prompt_logprobs is not None:
            whole |= prompt_logprobs(self._answers[0].opening.prompt_tokens, body.prompt_logprobs)
        return whole

    def _usage(self) -> Json:
        completions = [self._answers[index].completion for index in range(len(self._choices))]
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

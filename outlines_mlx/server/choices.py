"""A reply that is a list of choices, as chat and completions have it."""

import abc
import secrets
import time
from collections.abc import Iterator
from typing import ClassVar

from .answers import Event, Output
from .backend import Backend
from .errors import ApiError
from .figures import Json
from .replies import Reply, WireFormat
from .transport import server_sent

_DONE = b"data: [DONE]\n\n"


class ChoiceWriter(abc.ABC):
    """One choice of a reply in a wire format."""

    @abc.abstractmethod
    def whole(self, answer: Output) -> Json: ...

    @abc.abstractmethod
    def pieces(self, event: Event) -> Iterator[Json]:
        """Its part in the chunks of a stream. An `Output` gives at least one."""


class ChoicesBody(WireFormat):
    id_prefix: ClassVar[str]
    # The reply's `object` field, whole and streamed.
    objects: ClassVar[tuple[str, str]]

    def reply(self, backend: Backend) -> Reply:
        return _ChoicesReply(backend, self)

    @abc.abstractmethod
    def writer(self) -> ChoiceWriter: ...

    def beside_choices(self, first: Output) -> Json:
        """More fields for the top level of a whole reply."""
        return {}


class _ChoicesReply(Reply):
    def __init__(self, backend: Backend, body: ChoicesBody) -> None:
        super().__init__(backend, body)
        self._body = body
        self._writers = [body.writer() for _ in range(body.choice_count)]
        self._head: Json = {
            "id": f"{body.id_prefix}-{secrets.token_hex(12)}",
            "object": body.objects[body.stream],
            "created": int(time.time()),
            "model": backend.name,
        }
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None
        self._held: dict[int, list[Json]] = {}
        self._begun = 0

    def whole(self) -> Json:
        choices = [
            {"index": index} | self._writers[index].whole(answer) | _outcome(answer)
            for index, answer in sorted(self.answers.items())
        ]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        return whole | self._body.beside_choices(self.answers[0])

    def streamed(self, index: int, event: Event) -> bytes:
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        pieces = [blank | piece for piece in self._writers[index].pieces(event)]
        if isinstance(event, Output):
            pieces[-1] |= _outcome(event)
        chunks = [self._head | {"choices": [piece]} for piece in self._in_order(index, pieces)]
        is_over = isinstance(event, Output) and len(self.answers) == len(self._writers)
        if is_over and "usage" in self._head:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return b"".join(map(server_sent, chunks)) + (_DONE if is_over else b"")

    def failure(self, error: ApiError) -> bytes:
        return server_sent(error.body()) + _DONE

    def _in_order(self, index: int, pieces: list[Json]) -> list[Json]:
        """Holds a choice back until those before it have begun, as openai's helper requires."""
        if index < self._begun or not pieces:
            return pieces
        self._held.setdefault(index, []).extend(pieces)
        ready = []
        while self._begun in self._held:
            ready += self._held.pop(self._begun)
            self._begun += 1
        return ready

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.read,
            "completion_tokens": usage.written,
            "total_tokens": usage.read + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _outcome(answer: Output) -> Json:
    completion, calls = answer.completion, answer.completion.tool_calls
    has_called = calls and completion.finish_reason == "stop"
    outcome: Json = {
        "finish_reason": "tool_calls" if has_called else completion.finish_reason,
        "stop_reason": completion.stop_string,
    }
    # They stand beside the message, since clients send that back, perhaps to another server.
    return outcome | answer.figures()

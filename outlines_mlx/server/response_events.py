"""`/v1/responses`: its reply, which the events of a stream build up item by item."""

import itertools
import secrets
import time
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

from ..policies.generate.tool_schemas import INPUT
from ..results import Token, ToolCall
from ..results.calls import CallStart, Thought
from .answers import Event, Opening, Output
from .backend import Backend
from .errors import ApiError
from .figures import Entries, Json, arguments_of, call_confidences, confidences
from .replies import Reply, WireFormat
from .transport import server_sent

# For each type of item: how its id starts, and what its text is called.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
# The key of a call's text.
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


class Callee(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


class ResponseReply(Reply):
    """`repeated` is what a response says again of its request. `callees` are by full name."""

    def __init__(
        self, backend: Backend, body: WireFormat, repeated: Json, callees: Mapping[str, Callee]
    ) -> None:
        super().__init__(backend, body)
        self._callees = callees
        self._has_logprobs = body.lists_logprobs
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": backend.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            "store": False,
            "truncation": "disabled",
            **repeated,
        }

    def whole(self) -> Json:
        *_, last = (each for event in self.answers[0].replay() for each in self._events(event))
        return last["response"]

    def streamed(self, index: int, event: Event) -> bytes:
        return b"".join(map(self._framed, self._events(event)))

    def failure(self, error: ApiError) -> bytes:
        details = error.body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        reason = {"code": code, "message": details["message"]}
        failed = self._response | {"status": "failed", "error": reason, "output": self._output}
        events = [details | {"type": "error"}, {"type": "response.failed", "response": failed}]
        return b"".join(map(self._framed, events))

    def _framed(self, event: Json) -> bytes:
        return server_sent(event | {"sequence_number": next(self._numbers)}, event["type"])

    def _events(self, event: Event) -> Iterator[Json]:
        match event:
            case Opening():
                for name in ("created", "in_progress"):
                    yield {"type": f"response.{name}", "response": self._response}
            case Thought(text):
                item = yield from self._within("reasoning", summary=[])
                yield item.add(text)
            case CallStart(id_, full_name):
                name, namespace, is_custom = self._callees[full_name]
                named = {"name": name, "namespace": namespace} if namespace else {"name": name}
                kind = "custom_tool_call" if is_custom else "function_call"
                yield from self._within(kind, call_id=id_, **named)
            case Token() if self._item and self._item.kind == "custom_tool_call":
                pass  # Its tokens spell JSON. The text within that is sent whole.
            case Token():
                is_argument = self._item and self._item.kind == "function_call"
                kind = "function_call" if is_argument else "message"
                item = yield from self._within(kind, role="assistant")
                yield item.add(event.text, event if self._has_logprobs else None)
            case ToolCall():
                if self._item and self._item.kind == "custom_tool_call":
                    yield self._item.add(arguments_of(event).get(INPUT, ""))
                yield from self._close(not event.completion.truncated, call_confidences(event))
            case Output():
                yield from self._last(event)

    def _last(self, answer: Output) -> Iterator[Json]:
        completion = answer.completion
        is_whole = completion.finish_reason == "stop"
        if not completion.tool_calls:
            yield from self._within("message", role="assistant")
        yield from self._close(is_whole, confidences(completion, answer.ranking, answer.verdict))
        usage, status = self.usage(), "completed" if is_whole else "incomplete"
        outcome: Json = {
            "status": status,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "completed_at": int(time.time()) if is_whole else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.read,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.written,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.read + usage.written,
            },
        }
        if completion.call_probability is not None:
            outcome["call_probability"] = completion.call_probability
        yield {"type": f"response.{status}", "response": self._response | outcome}

    def _within(self, kind: str, **fields: object) -> Generator[Json, None, "_Item"]:
        """Start an item of this kind, unless one is being written."""
        if not self._item or self._item.kind != kind:
            yield from self._close(True, {})
            self._item = _Item(kind, len(self._output), fields)
            yield from self._item.open()
        return self._item

    def _close(self, is_whole: bool, figures: Json) -> Iterator[Json]:
        if self._item:
            *events, last = self._item.close("completed" if is_whole else "incomplete", figures)
            self._output.append(last["item"])
            self._item = None
            yield from (*events, last)


class _Item:
    """An item of the output. A call has its text under a key, and the others as their one part."""

    def __init__(self, kind: str, index: int, fields: Json) -> None:
        prefix, self._text_type = _KINDS[kind]
        self.kind, self._is_call = kind, kind in _CALL_TEXTS
        self._head = {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind, **fields}
        self._index = index
        self._place = {"item_id": self._head["id"], "output_index": index}
        self._place |= {} if self._is_call else {"content_index": 0}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._entries = Entries()

    def open(self) -> Iterator[Json]:
        blank: Json = {_CALL_TEXTS[self.kind]: ""} if self._is_call else {"content": []}
        yield self._of_item("added", blank | {"status": "in_progress"})
        if not self._is_call:
            yield self._event("content_part.added", part=self._part("", []))

    def add(self, text: str, token: Token | None = None) -> Json:
        entries = [self._entries.add(token)] if token else []
        self._texts.append(text)
        self._logprobs += entries
        return self._event(f"{self._text_type}.delta", delta=text, **self._listed(entries))

    def close(self, status: str, figures: Json) -> Iterator[Json]:
        text, listed = "".join(self._texts), self._listed(self._logprobs)
        if self._is_call:
            written = {_CALL_TEXTS[self.kind]: text}
            yield self._event(f"{self._text_type}.done", **written, name=self._head["name"])
            whole: Json = written | listed
        else:
            yield self._event(f"{self._text_type}.done", text=text, **listed)
            yield self._event("content_part.done", part=(part := self._part(text, self._logprobs)))
            whole = {"content": [part]}
        yield self._of_item("done", whole | figures | {"status": status})

    def _part(self, text: str, entries: list[Json]) -> Json:
        part = {"type": self._text_type, "text": text} | self._listed(entries)
        return part | ({"annotations": []} if self.kind == "message" else {})

    def _listed(self, entries: list[Json]) -> Json:
        return {"logprobs": entries} if entries or self.kind == "message" else {}

    def _of_item(self, stage: str, fields: Json) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._index, "item": self._head | fields}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", **self._place, **fields}

"""`/v1/messages`: its reply, whole or as the events of a stream."""

import secrets
from collections.abc import Iterator

from ..results import Token, ToolCall
from ..results.calls import CallStart, Thought
from .answers import Event, Opening, Output
from .backend import Backend
from .errors import ApiError
from .figures import Json, arguments_of
from .replies import Reply, WireFormat
from .transport import server_sent

# Clients insist on one. It is never checked.
_SIGNATURE = "outlines-mlx"


class MessageReply(Reply):
    def __init__(self, backend: Backend, body: WireFormat) -> None:
        super().__init__(backend, body)
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": backend.name,
        }
        self._blocks = 0
        self._open_type: str | None = None

    def whole(self) -> Json:
        answer = self.answers[0]
        completion, content = answer.completion, []
        if completion.reasoning is not None:
            content.append(_thinking(completion.reasoning, _SIGNATURE))
        if completion.tokens or not completion.tool_calls:
            content.append({"type": "text", "text": completion.text})
        content += [_tool_use(it.id, it.name, arguments_of(it)) for it in completion.tool_calls]
        return self._message | {"content": content} | _stop(answer) | self._closing(answer)

    def streamed(self, index: int, event: Event) -> bytes:
        return b"".join(server_sent(each, each["type"]) for each in self._events(event))

    def failure(self, error: ApiError) -> bytes:
        return server_sent(error.anthropic_body(), "error")

    def _events(self, event: Event) -> Iterator[Json]:
        match event:
            case Opening():
                usage = {"input_tokens": sum(self._prompt_lengths), "output_tokens": 0}
                blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                blank["usage"] = usage
                yield {"type": "message_start", "message": self._message | blank}
            case Thought(text):
                yield from self._within(_thinking("", ""))
                yield self._delta("thinking_delta", thinking=text)
            case CallStart(id_, name):
                yield from self._within(_tool_use(id_, name, {}))
            case Token(text=text) if self._open_type == "tool_use":
                yield self._delta("input_json_delta", partial_json=text)
            case Token(text=text):
                yield from self._within({"type": "text", "text": ""})
                yield self._delta("text_delta", text=text)
            case ToolCall():
                yield from self._close()
            case Output(completion=completion):
                if not completion.tool_calls:
                    yield from self._within({"type": "text", "text": ""})
                yield from self._close()
                yield {"type": "message_delta", "delta": _stop(event)} | self._closing(event)
                yield {"type": "message_stop"}

    def _within(self, block: Json) -> Iterator[Json]:
        """Start this block, unless one of its type is being written."""
        if self._open_type != block["type"]:
            yield from self._close()
            self._open_type = block["type"]
            yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._blocks, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._blocks}
            self._open_type, self._blocks = None, self._blocks + 1

    def _closing(self, answer: Output) -> Json:
        """Clients add Anthropic's counts of cached tokens to the input. Ours are a part of it."""
        usage = self.usage()
        counts = {
            "input_tokens": usage.read,
            "cached_tokens": usage.cached,
            "output_tokens": usage.written,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }
        return {"usage": counts} | answer.figures()


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(id_: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id_, "name": name, "input": arguments}


def _stop(answer: Output) -> Json:
    completion = answer.completion
    if completion.tool_calls and completion.finish_reason == "stop":
        reason = "tool_use"
    elif completion.stop_string is not None:
        reason = "stop_sequence"
    else:
        reason = "end_turn" if completion.finish_reason == "stop" else "max_tokens"
    return {"stop_reason": reason, "stop_sequence": completion.stop_string}

"""One choice of a reply, whole or as the pieces of a stream."""

import abc
import secrets
from collections.abc import Iterator, Sequence

from ..results import Token
from .answers import Answer, Event, Opening
from .bodies import ChatBody, CompletionBody
from .logprobs import ChatEntries, Json, end_entry, legacy_logprobs, prompt_logprobs, ranking_of


class Choice(abc.ABC):
    """Call `whole` once, or `pieces` with each event in turn."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._opening: Opening | None = None
        self._sent = 0

    def whole(self, answer: Answer) -> Json:
        self._opening = answer.opening
        return {"index": self._index} | self._whole(answer) | _outcome(answer)

    def pieces(self, event: Event) -> Iterator[Json]:
        for piece in self._pieces(event):
            yield {"index": self._index, "logprobs": None, "finish_reason": None} | piece

    def _pieces(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Opening):
            self._opening = event
            yield from self._first(event)
        elif isinstance(event, Token):
            self._sent += 1
            yield self._token(event)
        else:
            # A ranked answer arrives all at once.
            if self._opening is None:
                yield from self._pieces(event.opening)
            for token in event.completion.tokens[self._sent :]:
                yield from self._pieces(token)
            yield self._last(event) | _outcome(event)

    @abc.abstractmethod
    def _whole(self, answer: Answer) -> Json: ...

    @abc.abstractmethod
    def _first(self, opening: Opening) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _token(self, token: Token) -> Json: ...

    @abc.abstractmethod
    def _last(self, answer: Answer) -> Json: ...


def _outcome(answer: Answer) -> Json:
    completion = answer.completion
    has_called = answer.opening.function and not completion.truncated
    outcome: Json = {
        "finish_reason": "tool_calls" if has_called else completion.finish_reason,
        "stop_reason": completion.stop_string,
    }
    return outcome | ({"ranking": ranking_of(answer.ranking)} if answer.ranking else {})


class ChatChoice(Choice):
    def __init__(self, index: int, body: ChatBody) -> None:
        super().__init__(index)
        self._entries = ChatEntries() if body.logprobs else None

    @property
    def _function(self) -> str | None:
        return self._opening.function if self._opening else None

    def _whole(self, answer: Answer) -> Json:
        completion = answer.completion
        return {
            "message": self._message(completion.text) | _reasoning(completion.reasoning),
            "logprobs": self._logprobs(completion.tokens, end=end_entry(completion.end)),
        }

    def _first(self, opening: Opening) -> Iterator[Json]:
        yield {"delta": self._message("", index=0) | _reasoning(opening.reasoning)}

    def _token(self, token: Token) -> Json:
        delta: Json = {"content": token.text}
        if self._function:
            delta = {"tool_calls": [{"index": 0, "function": {"arguments": token.text}}]}
        return {"delta": delta, "logprobs": self._logprobs([token])}

    def _last(self, answer: Answer) -> Json:
        # A think block that the model opened unasked is only known with the completion.
        unsent = answer.completion.reasoning if answer.opening.reasoning is None else None
        end = end_entry(answer.completion.end)
        return {"delta": _reasoning(unsent), "logprobs": self._logprobs([], end=end)}

    def _message(self, text: str, **place: int) -> Json:
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if not self._function:
            return message
        function = {"name": self._function, "arguments": text}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return message | {"content": None, "tool_calls": [call | place]}

    def _logprobs(self, tokens: Sequence[Token], **more: Json | None) -> Json | None:
        if not self._entries:
            return None
        entries = [self._entries.next(token) for token in tokens]
        key = "arguments" if self._function else "content"
        return {"content": None, "refusal": None, key: entries, **more}


def _reasoning(text: str | None) -> Json:
    # Clients are split between the two names.
    return {} if text is None else {"reasoning": text, "reasoning_content": text}


class TextChoice(Choice):
    """The end token has an entry with no text. Clients that score count on a generated entry."""

    def __init__(self, index: int, body: CompletionBody) -> None:
        super().__init__(index)
        self._body = body
        self._offset = 0

    def _whole(self, answer: Answer) -> Json:
        opening, completion = answer.opening, answer.completion
        tokens = [*self._echoed(opening), *completion.tokens, *_end(answer)]
        whole = self._text(opening.echo + completion.text, tokens)
        if self._body.prompt_logprobs is not None:
            whole |= prompt_logprobs(opening.prompt_tokens, self._body.prompt_logprobs)
        return whole

    def _first(self, opening: Opening) -> Iterator[Json]:
        if self._body.echo:
            yield self._text(opening.echo, self._echoed(opening))

    def _token(self, token: Token) -> Json:
        return self._text(token.text, [token])

    def _last(self, answer: Answer) -> Json:
        return self._text("", _end(answer))

    def _echoed(self, opening: Opening) -> Sequence[Token]:
        return opening.prompt_tokens if self._body.echo else ()

    def _text(self, text: str, tokens: Sequence[Token]) -> Json:
        top, start = self._body.logprobs, self._offset
        self._offset += len(text)
        return {
            "text": text,
            "logprobs": None if top is None else legacy_logprobs(tokens, start, top),
        }


def _end(answer: Answer) -> list[Token]:
    return [answer.completion.end] if answer.completion.end else []

"""`/v1/completions`: its request, and the choices of its reply."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from ..results import Token
from .answers import Event, Opening, Output, Respond, SentPrompt
from .backend import Backend
from .bodies import TopCount
from .choices import ChoicesBody, ChoiceWriter
from .errors import ApiError, blaming
from .figures import Json, finite, prompt_logprobs, shown


class CompletionBody(ChoicesBody):
    id_prefix = "cmpl"
    objects = "text_completion", "text_completion"
    only_defaults: ClassVar[Mapping[str, object]] = {
        **ChoicesBody.only_defaults,
        "add_special_tokens": True,
    }

    prompt: list[Any]  # Each is text or a list of token ids.
    max_tokens: int | None = Field(None, ge=0)
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n

    @property
    def lists_logprobs(self) -> bool:
        return self.logprobs is not None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(each) is int for each in value)
            return is_ids or isinstance(value, str)

        if is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(is_prompt, given)):
            return given
        raise ValueError("Input should be text, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _asks_for_no_more(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported unless it equals n", "best_of")
        if self.suffix:
            raise ApiError("suffix is not supported", "suffix")
        return self

    def prepare(self, backend: Backend) -> tuple[Respond, list[SentPrompt]]:
        constraint = self.constraint(backend)
        limit = backend.max_tokens if self.max_tokens is None else self.max_tokens
        tops = [self.prompt_logprobs, self.logprobs if self.echo else None]
        prompt_top = max((top for top in tops if top is not None), default=None)
        task = self.task(
            backend,
            constraint,
            limit,
            prompt_top,
            self.echo,
            top_logprobs=self.logprobs,
            chat=False,
        )
        prompts = []
        for index, given in enumerate(self.prompt):
            with blaming(f"prompt[{index}]" if len(self.prompt) > 1 else "prompt"):
                prompt = backend.raw_prompt(given, constrained=constraint is not None)
                backend.check_fits(len(prompt.tokens), is_answered=limit > 0)
            prompts.append(SentPrompt(prompt, given))
        return task, prompts

    def writer(self) -> ChoiceWriter:
        return TextWriter(self)


class TextWriter(ChoiceWriter):
    """The end token has an entry with no text. Clients that score count on a generated entry."""

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._offset = 0

    def whole(self, answer: Output) -> Json:
        opening, completion = answer.opening, answer.completion
        echoed = opening.prompt_tokens if self._body.echo else ()
        tokens = [*echoed, *completion.tokens, completion.end]
        whole = self._text(opening.echo + completion.text, tokens)
        return whole | prompt_logprobs(opening.prompt_tokens, self._body.prompt_logprobs)

    def pieces(self, event: Event) -> Iterator[Json]:
        match event:
            case Opening(echo, tokens) if self._body.echo:
                yield self._text(echo, tokens)
            case Token(text=text):
                yield self._text(text, [event])
            case Output(completion=completion):
                yield self._text("", [completion.end])

    def _text(self, text: str, given: Sequence[Token | None]) -> Json:
        top, start = self._body.logprobs, self._offset
        self._offset += len(text)
        if top is None:
            return {"text": text, "logprobs": None}
        tokens = [token for token in given if token]
        *offsets, _ = itertools.accumulate((len(token.text) for token in tokens), initial=start)
        columns = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [_top(token, top) for token in tokens],
            "text_offset": offsets,
            "token_ids": [token.id for token in tokens],
            "constrained_logprobs": [finite(token.constrained_logprob) for token in tokens],
        }
        return {"text": text, "logprobs": columns}


def _top(token: Token, top: int) -> dict[str, float | None] | None:
    """The best `top` and the token itself, which is under the text that it has in `tokens`."""
    if token.logprob is None:
        return None
    listed: dict[str, float | None] = {}
    for other in token.alternatives[:top]:
        key = token.text if other.id == token.id else shown(other)
        if other.id != token.id and (key == token.text or key in listed):
            key = f"token_id:{other.id}"  # Two ids can have one spelling.
        listed[key] = finite(other.logprob)
    return listed | {token.text: finite(token.logprob)}

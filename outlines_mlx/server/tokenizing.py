"""`/tokenize` and `/detokenize`."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, model_validator

from . import limits
from .backend import Backend
from .bodies import Body
from .chat import ChatBody, Message
from .figures import Json


class TokenizeBody(ChatBody):
    """A `prompt` is raw text. `messages` give the prompt that the same chat request would have."""

    only_defaults: ClassVar[Mapping[str, object]] = {
        **ChatBody.only_defaults,
        "add_special_tokens": None,
    }

    messages: list[Message] = Field([], max_length=limits.MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either a prompt or messages")
        if self.prompt is not None and (self.tools or self.chat_template_kwargs):
            raise ValueError("tools and chat_template_kwargs need messages, not a prompt")
        return self

    def converted(self, backend: Backend) -> Json:
        if self.prompt is None:
            tokens = self.encoded(backend)[1].tokens
        else:
            tokens = backend.tokenize(self.prompt, self.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": backend.context_length}


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)

    def converted(self, backend: Backend) -> Json:
        return {"prompt": backend.detokenize(self.tokens)}

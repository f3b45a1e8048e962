"""The chat template: rendering messages, and reading its control tokens off a rendering."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from tokenizers import Tokenizer

from ..errors import LoadError, PromptError

Message = Mapping[str, Any]

_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = "A sample answer"


class ChatTemplate:
    """The template of mlx-lm's `tokenizer`, or `override` (Jinja source) in its place."""

    def __init__(self, tokenizer: Any, override: str | None) -> None:
        is_source = isinstance(override, str) and ("{{" in override or "{%" in override)
        if override is not None and not is_source:
            raise ValueError(f"chat_template must be Jinja source, not {override!r}")
        self._tokenizer = tokenizer
        self._override = override
        self.exists = override is not None or tokenizer.has_chat_template
        self.source = str(override or tokenizer.chat_template or "")
        self._sample = self._try([_QUESTION, {"role": "assistant", "content": _ANSWER}], False)
        self._shows_system = _ANSWER in self._try(
            [{"role": "system", "content": _ANSWER}, _QUESTION], True
        )
        # The space that some templates, such as Mistral's, put before an answer but not after
        # the prompt. The model expects it as part of the answer's first token.
        gap = self._sample.partition(_ANSWER)[0].removeprefix(self._try([_QUESTION], True))
        self.lead = gap if gap.isspace() else ""

    def _try(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        if not self.exists:
            return ""
        try:
            return self._apply(messages, add_generation_prompt=add_generation_prompt)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template is not valid Jinja: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError):
            return ""  # Raw prompts still work, and `render` will say what is wrong.

    def render(self, messages: Sequence[Message], thinking: bool) -> str:
        """The text up to where the assistant's answer starts."""
        if not self.exists:
            raise PromptError(
                "this model has no chat template: pass text as the prompt, "
                "or load the model with a chat_template"
            )
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = _fold_system(messages)
        try:
            return self._apply(messages, add_generation_prompt=True, enable_thinking=thinking)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise PromptError(f"the chat template refused the messages: {error}") from error

    def _apply(self, messages: Sequence[Message], **settings: Any) -> str:
        if self._override is not None:
            settings["chat_template"] = self._override
        return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **settings))

    def control_tokens(self, backend: Tokenizer) -> dict[str, int]:
        """Added tokens that give a text structure. Others, such as runs of spaces, are text."""
        markers = self.source + self._sample
        markers += (self._tokenizer.think_start or "") + (self._tokenizer.think_end or "")
        return {
            token.content: id_
            for id_, token in backend.get_added_tokens_decoder().items()
            if token.special
            or re.fullmatch(r"<[|｜].+[|｜]>", token.content)
            or (re.fullmatch(r"<.+>|\[.+\]", token.content) and token.content in markers)
        }

    def openings(self, control: Mapping[str, int]) -> tuple[str, ...]:
        """What a rendered chat starts with: its first control token, and the next after a BOS."""
        first = _leading(self._sample, control)
        if first and first == self._tokenizer.bos_token:
            return tuple(filter(None, (first, _leading(self._sample[len(first) :], control))))
        return (first,) if first else ()

    def turn_end(self, control: Mapping[str, int]) -> int | None:
        """The control token that closes an assistant's turn."""
        _, answer, rest = self._sample.rpartition(_ANSWER)
        return control.get(_leading(rest, control)) if answer else None


def _leading(text: str, control: Mapping[str, int]) -> str:
    text = text.lstrip()
    return max((name for name in control if text.startswith(name)), key=len, default="")


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def as_messages(prompt: Sequence[Any]) -> list[Message]:
    """Check a list of messages, and join content that came as a list of text parts."""
    messages: list[Message] = []
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"message {index} must be a dict with a role and content")
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list):
            parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
            if all(isinstance(part, str) for part in parts):
                content = "".join(map(str, parts))
        if not isinstance(content, str):
            raise PromptError(f"the content of message {index} must be text")
        messages.append({**message, "content": content})
    return messages

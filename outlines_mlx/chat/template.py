"""Rendering messages with the model's chat template."""

import inspect
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from ..errors import LoadError, PromptError
from ..pictures import MARK

Message = Mapping[str, Any]
Variables = Mapping[str, object]

# What samples say, so that the template's own text can be told from it.
QUESTION, ANSWER = "A sample question", "A sample answer"
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}

# transformers would take these for its own arguments. Tools and documents it hands on.
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_RESERVED -= {"tools", "documents"}


class ChatTemplate:
    """The template of mlx-lm's `tokenizer`, or `override` (Jinja source) in its place."""

    def __init__(self, tokenizer: Any, override: str | None) -> None:
        is_source = isinstance(override, str) and ("{{" in override or "{%" in override)
        if override is not None and not is_source:
            raise ValueError(f"chat_template must be Jinja source, not {override!r}")
        self._tokenizer = tokenizer
        self._override = override
        self.exists = override is not None or tokenizer.has_chat_template
        # Empty for the few templates that are written in Python.
        self.source = str(override or tokenizer.chat_template or "")
        self.words = frozenset(re.findall(r"\w+", self.source))
        # The templates of vision models show only content that is a list of parts.
        self._wants_parts = False
        self.placeholder = ""
        if QUESTION not in self.sample([ASKED]):
            self._wants_parts = True
            self._wants_parts = QUESTION in self.sample([ASKED])

    def may_read(self, name: str) -> bool:
        """Whether a variable or a role of this name can mean anything to the template."""
        return name in self.words or (self.exists and not self.source)

    def render(self, messages: Sequence[Message], variables: Variables) -> str:
        """The messages, and the generation prompt that opens the assistant's turn."""
        if not self.exists:
            raise PromptError(
                "this model has no chat template: pass text as the prompt, "
                "or load the model with a chat_template"
            )
        try:
            return self._apply(messages, variables, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can raise anything.
            raise PromptError(f"the chat template refused the messages: {error}") from error

    def sample(
        self, messages: Sequence[Message], variables: Variables | None = None, closed: bool = False
    ) -> str:
        """As `render`, but "" if that fails. If `closed`, there is no generation prompt."""
        if not self.exists:
            return ""
        try:
            return self._apply(messages, variables or {}, add_generation_prompt=not closed)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template is not valid Jinja: {error}") from error
        except Exception:
            return ""

    def _apply(self, messages: Sequence[Message], variables: Variables, **settings: Any) -> str:
        if self._override is not None:
            settings["chat_template"] = self._override
        marks = [mark for each in messages for mark in MARK.findall(each["content"] or "")]
        messages = [
            {**each, "content": _parts(each["content"])}
            if self._wants_parts or MARK.search(each["content"] or "")
            else each
            for each in messages
        ]
        settings |= {"enable_thinking": False, **variables}  # mlx-lm would switch it on.
        text = str(self._tokenizer.apply_chat_template(messages, tokenize=False, **settings))
        if not (marks and self.placeholder):
            return text
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(marks):
            raise ValueError("it has no place for a picture there; put it in a user's message")
        return first + "".join(map(operator.add, marks, rest))

    def find_placeholder(self, candidates: Sequence[str]) -> tuple[str, str]:
        """Learn what the template writes for a picture. Returns the markup on both sides."""
        parts = [
            {"type": "text", "text": QUESTION},
            {"type": "image"},
            {"type": "text", "text": ANSWER},
        ]
        text = self.exists and self._tokenizer.apply_chat_template(
            [{"role": "user", "content": parts}], tokenize=False, chat_template=self._override
        )
        if not (found := next((each for each in candidates if text and each in text), None)):
            raise LoadError("the chat template has no place for a picture; pass a chat_template")
        self.placeholder = found
        around = re.search(f"{QUESTION}(.*){re.escape(found)}(.*){ANSWER}", text, re.DOTALL)
        return (around[1], around[2]) if around else ("", "")


def _parts(content: str | None) -> list[Message]:
    pieces = MARK.split(content or "")
    return [
        {"type": "image"} if place % 2 else {"type": "text", "text": piece}
        for place, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]


def check_variables(variables: Variables) -> None:
    if reserved := _RESERVED.intersection(variables):
        raise ValueError(f"template_kwargs cannot set {min(reserved)}: it is no template variable")

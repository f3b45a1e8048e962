"""From what users pass as a prompt to token ids."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ContextLengthError, PromptError
from ..options import is_integer
from ..tokens.vocabulary import Vocabulary
from .template import ChatTemplate, Message, as_messages

_SLICE = 1 << 15  # characters


class ThinkMarkers(NamedTuple):
    start: tuple[int, ...]
    end: tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False
    # Token ids given by the caller are never tokenised anew at the join with a candidate.
    is_text: bool = True
    # It ends inside an open think block.
    is_thinking: bool = False
    # What the template puts between the prompt and an answer.
    lead: str = ""


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        context_length: int | None,
    ) -> None:
        self.context_length = context_length
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self.template = template
        self.vocabulary = vocabulary
        control = template.control_tokens(self._backend)
        self._openings = template.openings(control)
        self._names = re.compile("|".join(map(re.escape, sorted(control, key=len)[::-1])) or "(?!)")
        # Put inside a control token's name, this hides the name from the tokenizer.
        self._guard = f"guard{secrets.token_hex(8)}"
        self.think: ThinkMarkers | None = None
        if tokenizer.has_thinking:
            self.think = ThinkMarkers(tokenizer.think_start_tokens, tokenizer.think_end_tokens)
        # What the tokenizer puts before every text: its BOS, or nothing.
        added = tokenizer.encode("")
        self.start = added[:1] if added[:1] == [tokenizer.bos_token_id] else []

    def encode(
        self, prompt: Any, chat: bool | None, thinking: bool = False, constrained: bool = False
    ) -> Prompt:
        prompt = getattr(prompt, "messages", prompt)
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise PromptError(
                "a prompt is text, a Chat, a list of messages or a list of token ids, "
                f"not {type(prompt).__name__}"
            )
        if not prompt:
            raise PromptError("the prompt is empty")

        if isinstance(prompt, str):
            self.check_size("the prompt", prompt)
            rendered = chat is None and prompt.startswith(self._openings)
            if chat or (chat is None and self.template.exists and not rendered):
                return self._chat([{"role": "user", "content": prompt}], thinking)
            tokens = self.encode_raw(prompt)
            if rendered or constrained or thinking:
                tokens += self._think_transition(tokens, thinking)
            return Prompt(tokens, rendered, is_thinking=thinking and self._is_open(tokens))
        if is_integer(prompt[0]):
            if chat:
                raise PromptError("token ids are used as they are, so they exclude chat=True")
            tokens = self.check_ids(prompt)
            if thinking and not self._is_open(tokens):
                raise PromptError("with thinking, token ids must end inside an open think block")
            return Prompt(tokens, is_text=False, is_thinking=thinking)
        if isinstance(prompt[0], str):
            raise PromptError("a list of texts is a batch of prompts; pass it to a batch call")
        if chat is False:
            raise PromptError("messages need the chat template, so they exclude chat=False")
        messages = as_messages(prompt)
        self.check_size("the prompt", "".join(each["content"] for each in messages))
        return self._chat(messages, thinking)

    def check_fits(self, what: str, length: int) -> None:
        if self.context_length and length > self.context_length:
            raise ContextLengthError(
                f"{what} has {length:,} tokens, but the context holds {self.context_length:,}"
            )

    def check_size(self, what: str, text: str) -> None:
        """Tokenising megabytes takes gigabytes, so a long text is first tried in slices."""
        if not self.context_length or len(text) <= max(_SLICE, 8 * self.context_length):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE].encode(errors="replace")
            count += len(self.vocabulary.encode(piece))
            if count > 2 * self.context_length:  # Cuts add tokens, but never as many again.
                raise ContextLengthError(
                    f"{what} has {len(text):,} characters, "
                    f"but the context holds {self.context_length:,} tokens"
                )

    def encode_raw(self, text: str) -> list[int]:
        """`text` as the start of a document, with one BOS if the tokenizer uses one."""
        check_text(text)
        # Not verbose: transformers would warn about lengths that are checked, or windowed, later.
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._with_one_bos(tokens)

    def check_ids(self, ids: Sequence[Any]) -> list[int]:
        spellings = self.vocabulary.spellings
        for token in ids:
            if not (is_integer(token) and 0 <= token < len(spellings) and spellings[token]):
                raise PromptError(f"{token!r} is not a token id of this model")
        return [int(token) for token in ids]

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise PromptError("the text has no tokens in this vocabulary")
        if self.start:
            first = next(
                (i for i, token in enumerate(tokens) if [token] != self.start), len(tokens)
            )
            tokens = self.start + tokens[first:]
        return self.check_ids(tokens) if max(tokens) >= self.vocabulary.width else tokens

    def _chat(self, messages: list[Message], thinking: bool) -> Prompt:
        messages = [self._guard_message(message) for message in messages]
        begun = ""
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            begun = messages.pop()["content"]
            if not messages:
                raise PromptError("an assistant's message needs a message before it")
        text, lead = self.template.render(messages, thinking), self.template.lead
        if self.think:
            opening, closing = self._tokenizer.think_start, self._tokenizer.think_end
            if begun.lstrip().startswith(opening):  # Its own block replaces the template's.
                empty_block = rf"{re.escape(opening)}\s*({re.escape(closing)}\s*)?\Z"
                text = re.sub(empty_block, "", text)
            elif transition := self._think_transition(self._encode_rendered(text), thinking):
                text, lead = text + self.vocabulary.decode(transition).decode(), ""
            if thinking and begun and not (opening in begun and closing not in begun):
                raise PromptError("thinking comes before the answer, so it cannot continue one")
        if begun:
            text, lead = text + lead * (not begun[0].isspace()) + begun, ""
        tokens = self._encode_rendered(text)
        if not thinking:
            tokens += self._think_transition(tokens, thinking)
        return Prompt(tokens, is_chat=True, is_thinking=self._is_open(tokens), lead=lead)

    def _guard_message(self, message: Message) -> Message:
        # Templates look for the think block in an assistant's earlier answers.
        markers = (self._tokenizer.think_start, self._tokenizer.think_end)
        exempt = markers if message["role"] == "assistant" else ()

        def hide(name: re.Match[str]) -> str:
            return name[0] if name[0] in exempt else name[0][0] + self._guard + name[0][1:]

        def guard(value: Any) -> Any:
            if isinstance(value, str):
                return self._names.sub(hide, check_text(value))
            if isinstance(value, Mapping):
                return {key: guard(item) for key, item in value.items()}
            return [guard(item) for item in value] if isinstance(value, list) else value

        return dict(guard(message))

    def _encode_rendered(self, text: str) -> list[int]:
        if self._guard not in text:
            return self.encode_raw(text)
        encoding = self._backend.encode(text, add_special_tokens=False)
        tokens: list[int] = []
        run: list[int] = []  # The text tokens since the last control token, which ended at `start`.
        start = 0
        steps = [*zip(encoding.ids, encoding.offsets, strict=True), (None, (len(text), len(text)))]
        for token, (begin, end) in steps:
            if token is not None and token not in self.vocabulary.control:
                run.append(token)
                continue
            if self._guard in text[start:begin]:
                run = self.vocabulary.encode(text[start:begin].replace(self._guard, "").encode())
            tokens += run if token is None else [*run, token]
            run, start = [], end
        return self._with_one_bos(tokens)

    def _think_transition(self, tokens: list[int], thinking: bool) -> list[int]:
        """What opens or closes a think block, so that the prompt ends where `thinking` wants."""
        if not self.think:
            return []
        encode = self.vocabulary.encode
        if self._is_open(tokens):
            return [] if thinking else [*encode(b"\n"), *self.think.end, *encode(b"\n\n")]
        if thinking and _last(self._last_turn(tokens), self.think.end) < 0:
            return [*self.think.start, *encode(b"\n")]
        return []

    def _is_open(self, tokens: list[int]) -> bool:
        if not self.think:
            return False
        turn = self._last_turn(tokens)
        return _last(turn, self.think.start) > _last(turn, self.think.end)

    def _last_turn(self, tokens: list[int]) -> list[int]:
        return tokens[max(_last(tokens, (end,)) for end in self.vocabulary.end_tokens) + 1 :]


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the text has a lone surrogate at character {error.start}") from None
    return text


def _last(tokens: list[int], marker: tuple[int, ...]) -> int:
    for index in range(len(tokens) - len(marker), -1, -1):
        if tokens[index] == marker[0] and tuple(tokens[index : index + len(marker)]) == marker:
            return index
    return -1

"""From what users pass as a prompt to the token ids after which the model is to write."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from .. import pictures
from ..errors import ContextLengthError, PromptError, warn
from ..options import Options, is_integer
from ..tokens.vocabulary import Mask, Vocabulary
from .control import ControlTokens, check_text
from .format import Format
from .messages import as_messages, fit
from .reasoning import first_marker
from .single_turn import Loop, Step
from .template import ASKED, ChatTemplate, Message, check_variables
from .tool_prompts import tool_list, with_tools_as_text
from .tools import with_instruction

_SLICE = 1 << 15  # characters


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False
    # What was tokenised. Ids given by the caller have no text, and are never tokenised anew.
    text: str | None = None
    # It ends inside the reasoning.
    is_thinking: bool = False
    # It ends where the template starts an answer, not in the middle of somebody's text.
    is_at_answer: bool = False
    # The spaces that the template puts before an answer. They are part of its first token.
    lead: str = ""
    # What the user last said, or the whole of a raw text.
    source: str | None = None
    # That message has a picture too.
    source_has_picture: bool = False
    # The text of all its messages, without the template's own words, such as today's date.
    content: str | None = None
    # For a model that has learnt first calls alone: the calls that have had their results, and the
    # prompt from which it answers, if it makes no other.
    steps: tuple[Step, ...] = ()
    to_answer: Prompt | None = None


class Trusted(str):
    """Text that is taken for a rendered chat if it starts like one, without `chat=False`."""


class Vision(Protocol):
    """Turns the marks of pictures into tokens."""

    placeholders: list[str]

    def expand(self, text: str, placeholder: str) -> tuple[str, list[Any]]: ...

    def patched(self, tokens: list[int], pictures: list[Any]) -> list[int]: ...

    def has_blanks(self, tokens: list[int]) -> bool: ...


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        format: Format,
        control: ControlTokens,
        vocabulary: Vocabulary,
        context_length: int | None,
        origin: Mapping[str, str],
        vision: Vision | None,
    ) -> None:
        # Digests of the model. Results carry them, so that a calibration can refuse another's.
        self.origin = origin
        self._vision = vision
        self._around_picture = (
            template.find_placeholder(vision.placeholders) if vision else ("", "")
        )
        self._tokenizer = tokenizer
        self.template = template
        self.format = format
        self.control = control
        self.vocabulary = vocabulary
        self.context_length = context_length
        # What the tokenizer puts before every text: its BOS, or nothing.
        added = tokenizer.encode("")
        self.start = added[:1] if added[:1] == [tokenizer.bos_token_id] else []

    @property
    def reads_pictures(self) -> bool:
        return self._vision is not None

    def encode(self, prompt: Any, options: Options, constrained: bool = False) -> Prompt:
        prompt, chat = getattr(prompt, "messages", prompt), options.chat
        if pictures.has_picture(prompt):
            content = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
            prompt = [{"role": "user", "content": content}]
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
            rendered = not chat and prompt.startswith(self.control.chat_starts)
            if rendered and chat is None and not isinstance(prompt, Trusted):
                # No setting of chat would help a text that has lost its pictures.
                self._no_image_tokens(Prompt(self.encode_raw(prompt)))
                raise PromptError(
                    "the text starts as a rendered chat does; pass chat=True to send it as a "
                    "message, or chat=False if you rendered it yourself"
                )
            if chat or (chat is None and (self.template.exists or options.tools) and not rendered):
                encoded = self._chat([{"role": "user", "content": prompt}], options)
            else:
                encoded = self._no_image_tokens(self._raw(prompt, options, rendered, constrained))
            return dataclasses.replace(encoded, source=str(prompt), content=prompt)
        if is_integer(prompt[0]):
            return self._no_image_tokens(self._ids(prompt, options))
        if any(isinstance(each, Path) for each in prompt):
            raise PromptError('a path is no prompt; a picture is {"type": "image", "image": path}')
        if isinstance(prompt[0], str):
            raise PromptError("a list of texts is a batch of prompts; pass it to a batch call")
        if chat is False:
            raise PromptError("messages need the chat template, so they exclude chat=False")
        messages = as_messages(prompt)
        self.check_size("the prompt", whole := "".join(each["content"] for each in messages))
        self._check_pictures(whole)
        texts = "\n".join(pictures.text_only(each["content"]) for each in messages)
        encoded = dataclasses.replace(self._chat(messages, options), content=texts)
        if not (said := [each["content"] for each in messages if each["role"] == "user"]):
            return encoded
        source = pictures.text_only(said[-1])
        return dataclasses.replace(encoded, source=source, source_has_picture=source != said[-1])

    def encode_document(self, text: str, constrained: bool) -> Prompt:
        """Raw text, even if it starts as a chat does."""
        if not text:
            raise PromptError("the prompt is empty")
        self.check_size("the prompt", text)
        encoded = self._no_image_tokens(self._raw(text, Options(), False, constrained))
        return dataclasses.replace(encoded, source=text, content=text)

    def _no_image_tokens(self, prompt: Prompt) -> Prompt:
        if self._vision and self._vision.has_blanks(prompt.tokens):
            raise PromptError(
                "the prompt has the model's image token, but no picture; a rendered prompt loses "
                "its pictures, so pass the texts and pictures themselves"
            )
        return prompt

    def with_pictures(self, text: str) -> str:
        """A user's text for the middle of a rendered chat: each picture gets its markup."""
        self._check_pictures(text)
        before, after = self._around_picture
        return pictures.MARK.sub(lambda mark: before + mark[0] + after, self.control.guarded(text))

    def _check_pictures(self, text: str) -> None:
        if not self._vision and pictures.MARK.search(text):
            raise PromptError(
                "this model does not read pictures; load one that does with vision=True (--vision)"
            )

    def show(self, prompt: Prompt) -> str:
        """The text of `prompt`, with the BOS that the tokenizer adds."""
        if prompt.text is None:
            return self.vocabulary.decode(prompt.tokens).decode(errors="replace")
        bos = self.vocabulary.decode(self.start).decode()
        text = pictures.without_marks(prompt.text, self.template.placeholder)
        return bos + text.replace(self.control.guard, "").removeprefix(bos)

    def check_options(self, options: Options) -> None:
        """Refuse options that this model's format cannot honour."""
        variables, thinking = options.template_kwargs, options.thinking is not None
        check_variables(variables)
        if thinking and not self.format.reasoning:
            raise ValueError(
                "thinking needs a model that reasons, and this one has no think tokens, nor does "
                "its template show any; if it has markers, load it with reasoning_markers"
            )
        if thinking and self.format.switch.position(variables) is False:
            raise ValueError("thinking is on, but template_kwargs switch it off")
        for name in variables:
            if self.template.exists and not self.template.may_read(name):
                warn(f"template_kwargs: the chat template has no variable {name!r}")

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

    def check_ids(self, ids: Sequence[Any]) -> list[int]:
        spellings = self.vocabulary.spellings
        for token in ids:
            if not (is_integer(token) and 0 <= token < len(spellings) and spellings[token]):
                raise PromptError(f"{token!r} is not a token id of this model")
        return [int(token) for token in ids]

    def encode_raw(self, text: str) -> list[int]:
        """`text` as the start of a document, with one BOS if the tokenizer uses one."""
        check_text(text)
        # Not verbose: transformers would warn about lengths that are checked, or windowed, later.
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._with_one_bos(tokens)

    def encode_rendered(self, text: str) -> list[int]:
        """As `encode_raw`, for a text in which names of control tokens may be guarded."""
        if self._vision and pictures.MARK.search(text):
            expanded, seen = self._vision.expand(text, self.template.placeholder)
            return self._vision.patched(self.encode_rendered(expanded), seen)
        guard = self.control.guard
        if guard not in text:
            return self.encode_raw(text)
        encoding = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        tokens: list[int] = []
        run: list[int] = []  # The text tokens since the last control token, which ended at `start`.
        start = 0
        steps = [*zip(encoding.ids, encoding.offsets, strict=True), (None, (len(text), len(text)))]
        for token, (begin, end) in steps:
            if token is not None and token not in self.vocabulary.control:
                run.append(token)
                continue
            if guard in text[start:begin]:
                run = self.vocabulary.encode(text[start:begin].replace(guard, "").encode())
            tokens += run if token is None else [*run, token]
            run, start = [], end
        return self._with_one_bos(tokens)

    def encode_markup(self, text: bytes, markup: str) -> list[int]:
        """`text` and then the template's own `markup`, in the middle of a document."""
        first, *rest = self.control.names.split(markup)
        tokens = self.vocabulary.encode(text + first.encode())
        for name, plain in zip(rest[::2], rest[1::2], strict=True):
            tokens += [self.control.ids[name], *self.vocabulary.encode(plain.encode())]
        return tokens

    @functools.cached_property
    def reasoning_mask(self) -> Mask:
        """Text, and the end of the reasoning. The turn may not end: the answer is still to come."""
        stop = self.format.reasoning.stop if self.format.reasoning else ""
        return self.vocabulary.mask([*self.vocabulary.text_tokens, *self.control.found_in(stop)])

    def _ids(self, ids: Sequence[Any], options: Options) -> Prompt:
        if other := "chat=True" if options.chat else _template_only_option(options):
            raise PromptError(f"token ids are used as they are, so they exclude {other}")
        tokens, thinking = self.check_ids(ids), options.thinking is not None
        if thinking and not self._is_open(self._last_turn(tokens)):
            raise PromptError("with thinking, token ids must end inside an open think block")
        return Prompt(tokens, is_thinking=thinking)

    def _raw(self, text: str, options: Options, is_chat: bool, constrained: bool) -> Prompt:
        """Text that the template does not touch: a document, or a chat that the caller rendered."""
        if other := _template_only_option(options):
            raise PromptError(
                f"the chat template is not applied to this text, so it takes no {other}"
            )
        format, thinking = self.format, options.thinking is not None
        if is_chat and not thinking and text.endswith(format.endings):
            return self._at_answer(format.before_answer(text))
        tokens = self.encode_raw(text)
        if (reasoning := format.reasoning) and (is_chat or constrained or thinking):
            turn = self._last_turn(tokens)
            if self._is_open(turn):
                if not thinking:
                    return self._at_answer(reasoning.closed(text), is_chat)
            elif thinking:
                is_closed = turn.rstrip().endswith(reasoning.closing.strip())
                if is_closed and not text.endswith(format.endings):
                    raise PromptError("with thinking, the text must not close its think block")
                tokens = self.encode_raw(text := reasoning.opened(text))
        return Prompt(tokens, is_chat, text, is_thinking=thinking)

    def _chat(self, messages: list[Message], options: Options) -> Prompt:
        prompt = self._rendered(messages, options)
        may_answer = options.tools and options.tool_choice == "auto" and prompt.is_at_answer
        if not (may_answer and options.tools[0].format.is_single_turn):
            return prompt
        loop = Loop(messages)
        asked, notes = loop.to_answer()
        to_answer = self._rendered(asked, dataclasses.replace(options, tools=()))
        if notes:
            to_answer = self._at_answer(
                f"{to_answer.text}{to_answer.lead}{self.with_pictures(notes)}"
            )
        return dataclasses.replace(prompt, steps=tuple(loop.steps), to_answer=to_answer)

    def _rendered(self, messages: list[Message], options: Options) -> Prompt:
        format, thinking = self.format, options.thinking is not None
        begun = ""
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            *messages, last = messages
            begun = self._guarded(last)["content"]
            if not messages:
                raise PromptError("an assistant's message needs a message before it")
        switch = format.switch.on if thinking else format.switch.off
        variables = {**switch, **self.control.guarded(options.template_kwargs)}
        markup = ""  # What we write into the messages, and so must not be guarded.
        if options.tools:
            calls = options.tools[0].format
            if calls.is_prompted:
                messages, markup = list(map(self._guarded, messages)), calls.opening + calls.ending
            messages, variables = self._with_tools(messages, variables, options)
        fitted = fit(self.template, messages, variables)
        text = self.template.render([self._guarded(each, markup) for each in fitted], variables)
        if options.tools or options.template_kwargs or any("tool_calls" in m for m in messages):
            self.check_size("the prompt", text)

        reasoning = format.reasoning
        has_own_block = bool(reasoning and begun.lstrip().startswith(reasoning.start))
        if thinking and begun and not (has_own_block and self._is_open(begun)):
            raise PromptError("thinking comes before the answer, so it cannot continue one")
        if reasoning and has_own_block:
            text = reasoning.without_empty_block(text) + begun
            if self._is_open(begun) and not thinking:
                return self._at_answer(reasoning.closed(text))
        elif reasoning and thinking:
            text = reasoning.opened(text)
        elif begun:
            text = format.before_answer(text)
            text = (text.rstrip(" ") if begun[0].isspace() else text) + begun
        else:
            return self._at_answer(format.before_answer(text))
        return Prompt(self.encode_rendered(text), True, text, is_thinking=thinking)

    def _with_tools(
        self, messages: list[Message], variables: dict[str, object], options: Options
    ) -> tuple[list[Message], dict[str, object]]:
        """The template describes the tools if it can. Otherwise the system message does."""
        if "tools" in variables:
            raise PromptError("tools excludes the variable tools in template_kwargs")
        tools, calls = [tool.definition for tool in options.tools], options.tools[0].format
        tools = self.control.guarded(tools)
        if calls.is_prompted:
            must_call = options.tool_choice == "required"
            return with_tools_as_text(messages, tools, calls, must_call), variables
        listing = {**variables, "tools": tools}
        # A template may fail on a schema that it was not written for.
        if calls.lists_tools and self.template.sample([ASKED], listing):
            return messages, listing
        return with_instruction(messages, tool_list(tools)), variables

    def _at_answer(self, text: str, is_chat: bool = True) -> Prompt:
        body = text.rstrip(" ")
        tokens = self.encode_rendered(body)
        return Prompt(tokens, is_chat, body, is_at_answer=True, lead=text[len(body) :])

    def _guarded(self, message: Message, markup: str = "") -> Message:
        # Templates look for the think block in an assistant's earlier answers.
        reasoning, exempt = self.format.reasoning, self.control.names.findall(markup)
        if reasoning and not reasoning.is_channel and message["role"] == "assistant":
            exempt += [first_marker(reasoning.start), reasoning.stop]
        return dict(self.control.guarded(message, exempt))

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise PromptError("the text has no tokens in this vocabulary")
        if self.start:
            first = next(
                (i for i, token in enumerate(tokens) if [token] != self.start), len(tokens)
            )
            tokens = self.start + tokens[first:]
        return self.check_ids(tokens) if max(tokens) >= self.vocabulary.width else tokens

    def _is_open(self, turn: str) -> bool:
        return bool(self.format.reasoning and self.format.reasoning.is_open(turn))

    def _last_turn(self, tokens: list[int]) -> str:
        ends = (i for i, token in enumerate(tokens, 1) if token in self.vocabulary.end_tokens)
        return self.vocabulary.decode(tokens[max(ends, default=0) :]).decode(errors="replace")


def _template_only_option(options: Options) -> str:
    """The name of an option in force that only the chat template can honour, if there is one."""
    if options.tools:
        return "tools"
    return "template_kwargs" if options.template_kwargs else ""

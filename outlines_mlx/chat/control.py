"""The tokens that give a chat its structure, and keeping users' text from spelling them."""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import PromptError
from .format import Format, leading_tag


class ControlTokens:
    """Added tokens that are markup. Others, such as runs of spaces, are text."""

    def __init__(self, tokenizer: Any, jinja: str, format: Format) -> None:
        reasoning = format.reasoning
        self._markers = format.header + (reasoning.opening + reasoning.closing if reasoning else "")
        markup = jinja + format.sample + self._markers
        markup += (tokenizer.think_start or "") + (tokenizer.think_end or "")
        self.ids = {
            token.content: id_
            for id_, token in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            if token.special
            or re.fullmatch(r"<[|｜].+[|｜]>", token.content)
            or (re.fullmatch(r"<.+>|\[.+\]", token.content) and token.content in markup)
        }
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.names = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Put inside a control token's name, this hides the name from the tokenizer.
        self.guard = f"guard{secrets.token_hex(8)}"

        # What a rendered chat starts with: its first control token, and the next after a BOS.
        first = self._leading(format.sample)
        second = self._leading(format.sample[len(first) :]) if first == tokenizer.bos_token else ""
        self.chat_starts = tuple(filter(None, (first, second)))

        footer = next((each for each in format.footers if each.strip()), "")
        # Where a tag of plain text closes an answer, the token that ends the turn follows it.
        self.closing_tag = "" if self._leading(footer) else leading_tag(format.footers[0])
        footer = footer.lstrip().removeprefix(self.closing_tag)
        self.turn_end = self.ids.get(self._leading(footer))
        self.markers = self.found_in(self._markers)

    def found_in(self, markup: str) -> frozenset[int]:
        return frozenset(self.ids[name] for name in self.names.findall(markup))

    def guarded(self, value: Any, exempt: Collection[str] = ()) -> Any:
        """JSON data with the names of control tokens hidden, but for the `exempt` ones."""

        def hide(name: re.Match[str]) -> str:
            return name[0] if name[0] in exempt else name[0][0] + self.guard + name[0][1:]

        if isinstance(value, str):
            return self.names.sub(hide, check_text(value))
        if isinstance(value, Mapping):
            return {self.guarded(key): self.guarded(item, exempt) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guarded(item, exempt) for item in value]
        return value

    def _leading(self, text: str) -> str:
        found = self.names.match(text.lstrip())
        return found[0] if found else ""


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the text has a lone surrogate at character {error.start}") from None
    return text

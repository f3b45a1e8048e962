"""A compiled output type, and the protocol of the grammars behind its masks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .. import limits
from ..errors import ConstraintError
from ..tokens.vocabulary import BYTES, Mask, Vocabulary
from .transcriber import Transcriber


class State(Protocol):
    """A position in a language. Methods raise `ConstraintError` rather than guess."""

    def mask(self) -> Mask:
        """The legal next tokens; never none. End tokens are legal only where text may end."""

    def accepting(self) -> bool:
        """Whether the text may end here."""

    def advance(self, token: int) -> bool:
        """Consume a token that is no end token. If it is illegal, stay put and return False."""

    def fork(self) -> State:
        """An independent copy. Cheap."""

    # A grammar that cannot look ahead inherits these three.

    def forced_bytes(self) -> bytes:
        """The bytes that must come next."""
        return b""

    def forced_token(self) -> int | None:
        """The canonical token for the forced bytes, which `mask` would hold alone."""
        return None

    def shortcuts(self) -> list[bytes]:
        """Byte strings that may lead towards an end, worth trying whole. They need not be legal."""
        return []


class FreeText(State):
    """The state of no constraint. Its mask, if any, only bans what no text may hold."""

    def __init__(self, mask: Mask | None) -> None:
        self._mask = mask

    def mask(self) -> Mask | None:  # type: ignore[override]
        return self._mask

    def accepting(self) -> bool:
        return True

    def advance(self, token: int) -> bool:
        return True

    def fork(self) -> FreeText:
        return self


class Grammar(Protocol):
    """A set of texts, which can be followed token by token under any vocabulary."""

    def start(self, vocabulary: Vocabulary) -> State: ...


def matches(grammar: Grammar, tokens: Iterable[int], vocabulary: Vocabulary = BYTES) -> bool:
    """Whether `tokens`, which are bytes by default, are a whole text of the language."""
    state = grammar.start(vocabulary)
    return all(map(state.advance, tokens)) and state.accepting()


class Violation(Exception):
    """A finished text fails a check. `pointer` is the JSON value at fault, as far as is known."""

    def __init__(self, message: str, pointer: str = "") -> None:
        super().__init__(message)
        self.pointer = pointer


@dataclass(frozen=True)
class Language:
    """What an output type means, whatever the vocabulary."""

    grammar: Grammar
    # The value of a text that the grammar accepts. Raises `Violation`.
    parse: Callable[[str], Any] = str
    checked_afterwards: tuple[str, ...] = ()
    is_json: bool = False
    # Text to value, when the answer is to be picked by ranking whole candidates.
    choices: Mapping[str, Any] = field(default_factory=dict)
    # For the arguments of a call. They end without an end token, and `parse` takes their JSON.
    transcriber: Callable[[], Transcriber] | None = None
    # If it has quotes: the language for one source. Until then they are any string.
    for_source: Callable[[str], Language] | None = None
    has_quotes: bool = False
    # Whether the whole text is one quote, and no JSON.
    is_quote: bool = False
    # For JSON that something else wrote, if `parse` knows only the spellings that the grammar has.
    parse_foreign: Callable[[str], Any] | None = None
    # Whether the model makes up keys, and so could write one twice.
    has_free_keys: bool = False
    # The output type as JSON data, for a task's settings.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def held_to(self, source: str | None) -> Language:
        if not self.for_source:
            return self
        if source is None:
            raise ConstraintError("a quote needs a text to stand in; pass source")
        limits.SOURCE_SIZE.check(len(source))
        if not source.strip():
            raise ConstraintError("the source has no words to quote; pass source")
        if re.search("[\ud800-\udfff]", source):
            raise ConstraintError("the source has a lone surrogate")
        return self.for_source(source)

    def has_fields(self, text: str) -> bool:
        """Outlines writes the other half of an `Optional[Model]` as Python does, not as JSON."""
        return self.is_json and text != "None"


class Constraint:
    """An output type compiled by `Model.compile`. It can stand wherever an output type can."""

    def __init__(self, language: Language, vocabulary: Vocabulary) -> None:
        self._language = language
        self._vocabulary = vocabulary

    @property
    def checked_afterwards(self) -> tuple[str, ...]:
        """The rules that no mask enforces. They are checked on the finished output."""
        return self._language.checked_afterwards

    def accepts(self, text: str, *, source: str | None = None) -> bool:
        """Whether `text` could be returned: it passes the masks and the checks after them.

        Quotes need their `source`.
        """
        language = self._language.held_to(source)
        if not isinstance(text, str):
            raise TypeError(f"accepts takes the text of an output, not a {type(text).__name__}")
        if language.choices:
            return text in language.choices
        data = text.encode(errors="surrogatepass")
        tokens = self._vocabulary.encode(data)
        if self._vocabulary.decode(tokens) != data:
            return False
        if not matches(language.grammar, tokens, self._vocabulary):
            return False
        try:
            language.parse(text)
        except Violation:
            return False
        return True

    def __repr__(self) -> str:
        language = self._language
        kind = "JSON" if language.is_json else "text"
        if language.choices:
            kind = f"{len(language.choices)} choices"
        return f"Constraint({kind}, checked_afterwards={self.checked_afterwards})"


def language_of(constraint: Constraint) -> Language:
    return constraint._language


def dead_end() -> ConstraintError:
    return ConstraintError(
        "nothing can satisfy the constraint: it reaches a point where no token is legal"
    )

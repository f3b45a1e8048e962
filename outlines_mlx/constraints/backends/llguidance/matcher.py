"""Masks from llguidance, for regexes, JSON Schemas and grammars."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Literal

from cachetools import cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ....errors import ConstraintError
from ....tokens.vocabulary import BYTES, Mask, Vocabulary, allows, tokens_in
from ...constraint import dead_end

_LIMITS = LLParserLimits(verbose_errors=False)
_TRIAL_BYTES = 16
_MOST_SHORTCUTS = 512
_TOKENS_PER_BUDGET = 64


def _wide_limits(quoted: int) -> LLParserLimits:
    """An object takes a few parser items for each optional key, and GBNF some for each character.

    Other grammars keep the defaults, which refuse endless forced text sooner.
    """
    return LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000 + 500 * quoted,
        step_lexer_fuel=_LIMITS.step_lexer_fuel + 500 * quoted,
        step_max_items=500_000,
        verbose_errors=False,
    )


class TooComplexError(ConstraintError):
    """llguidance has exhausted one of its budgets."""


class LLGrammar:
    """A grammar in llguidance's own format. `what` names it in errors.

    `samples` gives short strings that its regexes match, which help to end a text at its limit.
    A grammar of JSON has a `hinted` twin for the same purpose, which `closing` describes.
    If each of its rules is known to end, `rules_end` gives it larger budgets. They grow further
    with the `quoted` characters of a source.
    """

    def __init__(
        self,
        text: str | Callable[[], str],
        what: str,
        samples: Callable[[], list[str]] = list,
        names_tokens: bool = False,
        hinted: LLGrammar | None = None,
        rules_end: bool = False,
        quoted: int = 0,
    ) -> None:
        self.hinted = hinted
        self._limits = _wide_limits(quoted) if rules_end else _LIMITS
        self._names_tokens = names_tokens
        self._samples = samples
        self._text = text
        self._what = what
        self._fresh: weakref.WeakKeyDictionary[Vocabulary, LLMatcher] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.tokens_since_mask = 0

    def start(self, vocabulary: Vocabulary) -> _GrammarState:
        if self._names_tokens and vocabulary is BYTES:
            raise ConstraintError("a grammar that names tokens cannot be explored or closed")
        with self._lock:
            if vocabulary not in self._fresh:
                text = self._text if isinstance(self._text, str) else self._text()
                matcher = LLMatcher(_tokenizer(vocabulary), text, log_level=0, limits=self._limits)
                if matcher.is_error():
                    raise ConstraintError(f"bad {self._what}: {_one_line(matcher.get_error())}")
                self._fresh[vocabulary] = matcher
            return _GrammarState(self, self._fresh[vocabulary].deep_copy(), vocabulary)

    @functools.cached_property
    def shortcuts(self) -> list[bytes]:
        endings = {text[start:].encode() for text in self._samples() for start in range(len(text))}
        return sorted(endings, key=lambda ending: (len(ending), ending))[:_MOST_SHORTCUTS]

    def failure(self, message: str) -> ConstraintError:
        # Copies share one lexer. If it has outgrown its limits, the next call gets a new one.
        self._fresh.clear()
        if message.startswith("NoExtension"):
            return dead_end()
        return TooComplexError(f"the {self._what} is too complex to follow: {_one_line(message)}")


class _GrammarState:
    """Checks every call, as a failed matcher raises nothing and just offers the end token."""

    def __init__(self, grammar: LLGrammar, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._grammar = grammar
        self._matcher = matcher
        self._vocabulary = vocabulary

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise self._grammar.failure(self._matcher.get_error())

    def mask(self) -> Mask:
        self._grammar.tokens_since_mask = 0
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        if any(allows(mask, end) for end in self._vocabulary.end_tokens) and not self.accepting():
            raise ConstraintError(
                "the grammar names an end token; leave it out, as one follows every whole output"
            )
        return mask[: (self._vocabulary.width + 7) // 8]

    def forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def forced_token(self) -> int | None:
        token = next(iter(self._matcher.compute_ff_tokens()), None)
        return None if token in self._vocabulary.end_tokens else token

    def shortcuts(self) -> list[bytes]:
        return self._grammar.shortcuts

    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    def advance(self, token: int) -> bool:
        if self._matcher.is_stopped():
            self._raise_if_failed()
            return False
        self._renew_budget()
        consumed = self._matcher.try_consume_tokens([token]) == 1
        self._raise_if_failed()
        if not consumed:
            # Past its limits the lexer refuses every token. Only a mask tells why.
            probe = self._matcher.deep_copy()
            probe.compute_bitmask()
            if probe.get_error().startswith("lexer"):
                raise self._grammar.failure(probe.get_error())
        return consumed

    def _renew_budget(self) -> None:
        """The lexer's budget is for one step, and only computing a mask renews it."""
        self._grammar.tokens_since_mask += 1
        if self._grammar.tokens_since_mask > _TOKENS_PER_BUDGET:
            self._grammar.tokens_since_mask = 0
            self._matcher.deep_copy().compute_bitmask()

    def fork(self) -> _GrammarState:
        return _GrammarState(self._grammar, self._matcher.deep_copy(), self._vocabulary)


@functools.lru_cache(128)
def probe_terminal(terminal: str) -> Literal["fine", "empty", "too complex"]:
    """Whether a Lark terminal or a `%json` number can be followed. Compiling does not show it.

    It gets llguidance's own, smaller budgets, since it is to be one of many in a grammar.
    """
    name = "tried" if terminal.startswith("%json") else "TRIED"
    grammar = LLMatcher.grammar_from_lark(f"start: {name}\n{name}: {terminal}")
    matcher = LLMatcher(_tokenizer(BYTES), grammar, log_level=0)
    for count in range(_TRIAL_BYTES):
        options = [byte for byte in tokens_in(matcher.compute_bitmask()) if byte < 256]
        if matcher.is_error():
            is_empty = not count and matcher.get_error().startswith("NoExtension")
            return "empty" if is_empty else "too complex"
        if not options:
            break
        matcher.consume_token(max(options, key=lambda byte: bytes([byte]).isalnum()))
    return "fine"


def has_matches(terminal: str, quoted: int) -> bool:
    """Whether a Lark terminal with a source of `quoted` characters matches any text."""
    lark = LLMatcher.grammar_from_lark(f"start: TRIED\nTRIED: {terminal}")
    state = LLGrammar(lark, "quote", rules_end=True, quoted=quoted).start(BYTES)
    try:
        return bool(state.mask())
    except TooComplexError:
        raise
    except ConstraintError:
        return False


def _one_line(message: str) -> str:
    return " ".join(message.split("<state>")[0].split())[:400]


class _TokenizerAdapter:
    """A vocabulary in the shape that llguidance's `TokenizerWrapper` takes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # A first byte of 0xFF marks a control token, so the text token for it has to go.
        self.tokens = [b"" if s.startswith(b"\xff") else s for s in vocabulary.spellings]
        self.special_token_ids = sorted(vocabulary.control)
        self.eos_token_id, self.bos_token_id = vocabulary.end_tokens[0], None
        self._vocabulary = weakref.proxy(vocabulary)

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data)


@cached(weakref.WeakKeyDictionary(), lambda vocabulary: vocabulary, condition=threading.Condition())
def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    wrapper = TokenizerWrapper(_TokenizerAdapter(vocabulary))
    return LLTokenizer(wrapper, eos_token=list(vocabulary.end_tokens))

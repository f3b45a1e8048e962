"""Masks from llguidance, for regexes, JSON Schemas and grammars."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..errors import ConstraintError
from ..text.vocabulary import BYTES, Mask, Vocabulary, allows
from .constraint import dead_end

_LIMITS = LLParserLimits(verbose_errors=False)
_MOST_SHORTCUTS = 512
_TOKENS_PER_BUDGET = 64
_tokenizers: weakref.WeakKeyDictionary[Vocabulary, LLTokenizer] = weakref.WeakKeyDictionary()
_building = threading.Lock()


class TooComplexError(ConstraintError):
    """llguidance has exhausted one of its budgets."""


class Grammar:
    """A grammar in llguidance's own format. `what` names it in errors.

    `samples` gives short strings that the regexes in it match, for closing to try.
    """

    def __init__(
        self,
        text: str | Callable[[], str],
        what: str,
        samples: Callable[[], list[str]] = list,
        names_tokens: bool = False,
    ) -> None:
        self._names_tokens = names_tokens
        self._samples = samples
        self._text = text
        self._what = what
        self._fresh: weakref.WeakKeyDictionary[Vocabulary, LLMatcher] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.tokens_since_mask = 0

    def start(self, vocabulary: Vocabulary) -> _Matcher:
        if self._names_tokens and vocabulary is BYTES:
            raise ConstraintError("a grammar that names tokens cannot be explored or closed")
        with self._lock:
            if vocabulary not in self._fresh:
                text = self._text if isinstance(self._text, str) else self._text()
                matcher = LLMatcher(_tokenizer(vocabulary), text, log_level=0, limits=_LIMITS)
                if matcher.is_error():
                    raise ConstraintError(f"bad {self._what}: {_one_line(matcher.get_error())}")
                self._fresh[vocabulary] = matcher
            return _Matcher(self, self._fresh[vocabulary].deep_copy(), vocabulary)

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


class _Matcher:
    """llguidance never raises: after an error it offers the end token, as after a clean stop."""

    def __init__(self, grammar: Grammar, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._grammar = grammar
        self._matcher = matcher
        self._vocabulary = vocabulary

    def _checked(self) -> None:
        if self._matcher.is_error():
            raise self._grammar.failure(self._matcher.get_error())

    def mask(self) -> Mask:
        self._grammar.tokens_since_mask = 0
        mask = self._matcher.compute_bitmask()
        self._checked()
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
            self._checked()
            return False
        self._keep_budget()
        consumed = self._matcher.try_consume_tokens([token]) == 1
        self._checked()
        if not consumed:
            # A lexer past its limits refuses every token, and says why only to one who insists.
            insisting = self._matcher.deep_copy()
            if not insisting.consume_token(token) and insisting.get_error().startswith("lexer"):
                raise self._grammar.failure(insisting.get_error())
        return consumed

    def _keep_budget(self) -> None:
        """The lexer's budget is for one step, and only computing a mask renews it."""
        self._grammar.tokens_since_mask += 1
        if self._grammar.tokens_since_mask > _TOKENS_PER_BUDGET:
            self._grammar.tokens_since_mask = 0
            self._matcher.deep_copy().compute_bitmask()

    def fork(self) -> _Matcher:
        return _Matcher(self._grammar, self._matcher.deep_copy(), self._vocabulary)


def problem_with(grammar: str) -> str:
    """Why llguidance refuses a grammar that names no control token; "" if it does not."""
    matcher = LLMatcher(_tokenizer(BYTES), grammar, log_level=0, limits=_LIMITS)
    return _one_line(matcher.get_error()) if matcher.is_error() else ""


def _one_line(message: str) -> str:
    return " ".join(message.split("<state>")[0].split())[:400]


class _Spellings(SimpleNamespace):
    """A vocabulary in the shape that llguidance wraps."""

    def __call__(self, data: bytes) -> list[int]:
        return self.vocabulary.encode(data)


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    with _building:
        if vocabulary not in _tokenizers:
            # A first byte of 0xFF marks a control token, so the text token for it has to go.
            tokens = [b"" if s.startswith(b"\xff") else s for s in vocabulary.spellings]
            spellings = _Spellings(
                vocabulary=weakref.proxy(vocabulary),
                tokens=tokens,
                special_token_ids=sorted(vocabulary.control),
                eos_token_id=vocabulary.end_tokens[0],
                bos_token_id=None,
            )
            _tokenizers[vocabulary] = LLTokenizer(
                TokenizerWrapper(spellings), eos_token=list(vocabulary.end_tokens)
            )
        return _tokenizers[vocabulary]

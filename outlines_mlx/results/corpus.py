"""Figures over many scored texts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .completion import Completion
from .logspace import exp_or_inf


@dataclass
class Corpus:
    """Running totals. A token without a log-probability counts neither as a token nor as bytes."""

    logprob: float = 0.0
    tokens: int = 0
    bytes: int = 0

    def add(self, completion: Completion) -> None:
        if completion.scored_tokens:
            self.logprob += completion.logprob
            self.tokens += completion.scored_tokens
            self.bytes += len(completion.text.encode())
            self.bytes -= sum(len(t.bytes) for t in completion.tokens if t.logprob is None)

    @property
    def perplexity(self) -> float:
        if not self.tokens:
            raise ValueError("perplexity needs at least one scored token")
        return exp_or_inf(-self.logprob / self.tokens)

    @property
    def bits_per_byte(self) -> float:
        if self.bytes <= 0:
            raise ValueError("bits per byte needs at least one scored byte")
        return -self.logprob / math.log(2) / self.bytes


def _totals(completions: Iterable[Completion]) -> Corpus:
    corpus = Corpus()
    for completion in completions:
        if not isinstance(completion, Completion):
            raise TypeError(f"expected what model.score returns, not {type(completion).__name__}")
        corpus.add(completion)
    return corpus


def perplexity(completions: Iterable[Completion]) -> float:
    """The perplexity of a corpus, in which every token weighs the same."""
    return _totals(completions).perplexity


def bits_per_byte(completions: Iterable[Completion]) -> float:
    """Bits per UTF-8 byte of a corpus. Unlike perplexity, it compares across tokenizers."""
    return _totals(completions).bits_per_byte

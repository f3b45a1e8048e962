"""One step of a text: the token, what else could have stood there, and what it all cost."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass
from typing import Any

from .logspace import from_json, to_json


@dataclass(frozen=True, slots=True, repr=False)
class Alternative:
    """A legal token at some step."""

    id: int
    bytes: builtins.bytes
    text: str
    logprob: float
    constrained_logprob: float

    def __repr__(self) -> str:
        return f"Alternative({self.text!r}, logprob={self.logprob:.3f})"


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    """A generated or scored token.

    `logprob` is what the model believes, `constrained_logprob` the share among the legal tokens,
    and `allowed_mass` the probability of all legal tokens. These and `rank` (1 is the model's
    favourite) are `None` for the first token of a text without context. `text` is the characters
    that the token completes, at `offset` in the whole text; `bytes` is its true spelling.
    """

    id: int
    bytes: builtins.bytes
    text: str
    offset: int
    logprob: float | None
    constrained_logprob: float | None
    allowed_mass: float | None
    rank: int | None
    forced: bool
    alternatives: tuple[Alternative, ...]

    @property
    def probability(self) -> float | None:
        """The share among the legal tokens: exp(`constrained_logprob`)."""
        return None if self.constrained_logprob is None else math.exp(self.constrained_logprob)

    def __repr__(self) -> str:
        logprob = "None" if self.logprob is None else f"{self.logprob:.3f}"
        return f"Token({self.text!r}, logprob={logprob}{', forced' * self.forced})"


@dataclass(frozen=True, slots=True)
class Usage:
    """What a result cost. A forward pass shared by a batch counts for each of its rows."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    forward_passes: int
    attempts: int


def pack_token(token: Token) -> list[Any]:
    """The stored form. A list, because a result holds many; see `docs/results.md`."""
    alternatives = [
        [each.id, each.text, to_json(each.logprob), to_json(each.constrained_logprob), *_hex(each)]
        for each in token.alternatives
    ]
    return [
        token.id,
        token.text,
        to_json(token.logprob),
        to_json(token.constrained_logprob),
        token.allowed_mass,
        token.rank,
        token.forced,
        alternatives,
        *_hex(token),
    ]


def unpack_token(packed: list[Any], offset: int) -> Token:
    id_, text, logprob, constrained, mass, rank, forced, others, *spelling = packed
    alternatives = tuple(
        Alternative(other, _unhex(shown, spelt), shown, from_json(raw), from_json(masked))
        for other, shown, raw, masked, *spelt in others
    )
    scores = from_json(logprob), from_json(constrained), mass, rank
    return Token(id_, _unhex(text, spelling), text, offset, *scores, forced, alternatives)


def _hex(token: Token | Alternative) -> list[str]:
    return [] if token.bytes == token.text.encode() else [token.bytes.hex()]


def _unhex(text: str, spelling: list[str]) -> bytes:
    return bytes.fromhex(spelling[0]) if spelling else text.encode()

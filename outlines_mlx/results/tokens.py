"""One step of a text: the token, what else could have stood there, and what it all cost."""

import builtins
import math
from dataclasses import dataclass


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
        forced = ", forced" if self.forced else ""
        return f"Token({self.text!r}, logprob={logprob}{forced})"


@dataclass(frozen=True, slots=True)
class Usage:
    """What a result cost. A forward pass shared by a batch counts for each of its rows."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    forward_passes: int
    attempts: int

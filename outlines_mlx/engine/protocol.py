"""What policies ask of the scheduler, and what they get back. Plain data, no MLX.

A policy is a generator. It yields a `ForwardRequest`, is sent one result for each of its queries,
and returns its own result. A request names its whole context, so a policy never handles a cache:
the scheduler works out which tokens are new.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..options import Options
from ..results.logspace import log_sum
from ..tokens.vocabulary import Mask

# Every node of a tree attends over all the others' slots, so trees grow in parts of this size.
NODES_AT_ONCE = 128
# What a policy that reads a tree in several moves keeps of it, besides room for long paths.
NODES_KEPT = 512


@dataclass(slots=True)
class Draw:
    """How to pick a token. `history` is only needed by the user's logits processors."""

    options: Options
    key: int
    bias: Mapping[int, float]
    history: list[int]
    # How often the output has used each token, if a penalty is in force.
    counts: Mapping[int, int]


class TokenGroups(NamedTuple):
    """Sets of tokens whose total probabilities are wanted. The reads of one model share them."""

    ids: np.ndarray  # [U]: the tokens that are in any group.
    members: np.ndarray  # [U, groups]: 1 or 0.


@dataclass(slots=True)
class LogitsQuery:
    """A question about the token that follows `(move.tokens + branch)[:at]`."""

    at: int
    branch: tuple[int, ...] = ()
    # Tokens to score, whatever their rank. Their logits are computed in float32.
    tokens: Sequence[int] = ()
    # Called while the network runs, on any thread. None allows every token.
    mask: Callable[[], Mask | None] | None = None
    # How many of the best legal tokens to list.
    top: int = 0
    draw: Draw | None = None
    groups: TokenGroups | None = None


@dataclass(slots=True)
class LogitsResult:
    """`logits` covers the tokens named, listed and drawn; `ranks` those named and drawn."""

    logits: dict[int, float]
    ranks: dict[int, int]
    # Log-sum-exp over all logits, and over the legal ones.
    total: float
    allowed: float
    legal_count: int
    top: list[int] = field(default_factory=list)
    drawn: int = -1
    # The probability of each of the read's `groups`, before the mask.
    masses: Sequence[float] = ()

    def logprob(self, token: int) -> float:
        return min(self.logits[token] - self.total, 0.0)

    def constrained_logprob(self, token: int) -> float:
        if self.legal_count == 1:
            return 0.0
        return (
            min(self.logits[token] - self.allowed, 0.0) if self.allowed > -math.inf else -math.inf
        )

    def among(self, legal: Sequence[int], top: int) -> LogitsResult:
        """This reading under a mask of just `legal`, all of which it named."""
        best = sorted(legal, key=lambda token: (-self.logits[token], token))[:top] if top else []
        allowed = log_sum(self.logits[token] for token in legal)
        masked = allowed, len(legal), best
        return LogitsResult(self.logits, self.ranks, self.total, *masked, self.drawn, self.masses)


class Draft(NamedTuple):
    """Tokens that may follow a move, and the reads that the policy would then ask for."""

    tokens: list[int]
    reads: list[LogitsQuery]


@dataclass(slots=True)
class ForwardRequest:
    """Reads on `tokens` come first, in order of `at`; reads on branches follow in any order."""

    tokens: list[int]
    reads: list[LogitsQuery]
    # How many more slots its branches and later moves may fill. Memory is set aside for them.
    reserve: int = 0
    # Called when spare positions are cheap. The draft's readings follow the move's own.
    speculate: Callable[[], Draft | None] | None = None
    # Later moves go on from these branches, so a tree of up to this many nodes is kept for them.
    keep: int = 0
    nodes_at_once: int = NODES_AT_ONCE
    # This many of `tokens` are as in the policy's last move, and need not be compared again.
    unchanged: int = 0
    # The last read draws a token, and the next move is likely to ask only what follows that token.
    # The pass for it is then launched before the policy has seen the token.
    runs_ahead: bool = False


@dataclass
class Progress:
    """Shared by a policy and the scheduler: costs so far, and tokens ready to be streamed."""

    forward_passes: int = 0
    cached_tokens: int = 0
    stream: deque[Any] = field(default_factory=deque)


Result = TypeVar("Result")
Policy = Generator[ForwardRequest, list[LogitsResult], Result]
# The scheduler calls this to start a job.
Request = Callable[[Progress], Policy[Any]]

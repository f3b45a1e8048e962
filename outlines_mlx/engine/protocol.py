"""What policies ask of the scheduler, and what they get back. Plain data, no MLX.

A policy is a generator. It yields a `ForwardRequest`, is sent one result for each of its queries,
and returns its own result. A request names its whole context, so a policy never handles a cache:
the scheduler works out which tokens are new.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ..options import Options
from ..results.logspace import log_sum
from ..tokens.vocabulary import Mask

# Tree attention is quadratic in the nodes, so a tree is fed in chunks of this size.
NODES_AT_ONCE = 128
# How much of a tree stays cached between the requests that extend it, besides its longest path.
NODES_KEPT = 512
# A draft has costs that no pass shows, so one that promises less is not worth the trouble.
MIN_SPEEDUP = 1.05
# A hit rate's prior counts as this many guesses. Each guess, and each that a resting drafter is
# not asked for, leaves these shares of the evidence.
_PRIOR_WEIGHT, _KEPT_BY_GUESS, _KEPT_BY_REST = 3, 0.97, 0.995


@dataclass(slots=True)
class SamplingParams:
    """How to sample one token. `history` is only needed by the user's logits processors."""

    options: Options
    key: int
    bias: Mapping[int, float]
    history: list[int]
    # How often the output has used each token, if a penalty is in force.
    counts: Mapping[int, int]


class TokenGroups(NamedTuple):
    """Sets of tokens whose total probabilities are wanted. All queries of a model share them."""

    ids: np.ndarray  # [U]: the tokens that are in any group.
    members: np.ndarray  # [U, groups]: 1 or 0.


@dataclass(slots=True)
class LogitsQuery:
    """Asks about the token that follows `(request.tokens + branch)[:at]`."""

    at: int
    branch: tuple[int, ...] = ()
    # Tokens to score, whatever their rank. Their logits are computed in float32.
    tokens: Sequence[int] = ()
    # Called while the network runs, on any thread. None allows every token.
    mask: Callable[[], Mask | None] | None = None
    # How many of the best legal tokens to list.
    top: int = 0
    sampling: SamplingParams | None = None
    groups: TokenGroups | None = None


@dataclass(slots=True)
class LogitsResult:
    """`logits` covers the tokens named, listed and sampled; `ranks` those named and sampled."""

    logits: dict[int, float]
    ranks: dict[int, int]
    # Log-sum-exp over all logits, and over the legal ones.
    total: float
    allowed: float
    legal_count: int
    top: list[int] = field(default_factory=list)
    sampled: int = -1
    # The probability of each of the query's `groups`, before the mask.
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
        """This result under a mask of just `legal`, all of which its query named."""
        best = sorted(legal, key=lambda token: (-self.logits[token], token))[:top] if top else []
        allowed = log_sum(self.logits[token] for token in legal)
        masked = allowed, len(legal), best
        return LogitsResult(self.logits, self.ranks, self.total, *masked, self.sampled, self.masses)


class Feature(NamedTuple):
    """The pooled output of a layer, counted from 1."""

    layer: int
    pooling: Literal["mean", "max", "last"]
    # The tokens after the text, if it is read at their end. The engine only passes this through.
    suffix: tuple[int, ...] = ()


@dataclass(slots=True)
class HiddenQuery:
    """Asks for `features` of the last `span` tokens of `(request.tokens + branch)[:at]`.

    On a branch, `span` must be 1.
    """

    at: int
    branch: tuple[int, ...]
    features: tuple[Feature, ...]
    span: int = 1


# Vectors of unit length, in float32.
HiddenResult = dict[Feature, np.ndarray]
Query = LogitsQuery | HiddenQuery


class Draft(NamedTuple):
    """Speculative tokens after a request, and the queries that the policy would then make."""

    tokens: list[int]
    queries: list[LogitsQuery]


class DraftToken(NamedTuple):
    token: int
    query: LogitsQuery  # About the token after it.
    saving: float  # The seconds that verifying it is expected to save.


class HitRate:
    """How often some kind of guess has been right of late."""

    def __init__(self, prior: float = 0.7) -> None:
        self._prior = prior
        self._hits = self._guesses = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self._prior) / (self._guesses + _PRIOR_WEIGHT)

    def learn(self, is_hit: bool) -> None:
        self._hits = _KEPT_BY_GUESS * self._hits + is_hit
        self._guesses = _KEPT_BY_GUESS * self._guesses + 1

    def rest(self) -> None:
        """Drift back to the prior, so that a drafter that has not paid is tried again in time."""
        self._hits *= _KEPT_BY_REST
        self._guesses *= _KEPT_BY_REST


class DraftModelCosts(NamedTuple):
    seconds: float  # Of one guess.
    # They last as long as the model, so that a short output profits from the ones before.
    hit_rates: dict[Hashable, HitRate]


class DraftBudget(NamedTuple):
    """What a policy weighs a draft by. Costs are in seconds."""

    verifying: Callable[[int], float]  # The pass that is due, with so many drafted tokens.
    stepping: Callable[[int], float]  # A later pass of so many tokens.
    max_tokens: int
    guesses: int | None  # If it is set, this many are verified whatever they cost.
    model: DraftModelCosts | None


@dataclass(slots=True)
class ForwardRequest:
    """Queries on `tokens` come first, in order of `at`; those on branches follow in any order.

    If none asks for logits, the forward pass exits after the last layer that is read.
    """

    tokens: list[int]
    queries: Sequence[Query]
    # How many more KV slots its branches and later requests may fill. Memory is reserved for them.
    reserve: int = 0
    # Called when few rows run. Results for as much of the draft as is fed follow the request's own.
    speculate: Callable[[DraftBudget], Drafting[list[DraftToken]]] | None = None
    # Later requests extend these branches, so a tree of up to this many nodes stays cached.
    keep: int = 0
    # In place of queries: jobs of their own, run as a batch. The policy is sent their results.
    forks: Sequence[Request] = ()
    nodes_at_once: int = NODES_AT_ONCE
    # This many of `tokens` are as in the policy's last request, and need not be compared again.
    unchanged: int = 0
    # The last query samples a token, and the next request is likely to ask only what follows it.
    # That pass is then launched before the policy has seen the token, as mlx-lm's decode loop does.
    runs_ahead: bool = False
    # This many of the last `tokens` are guesses, which a later request may take back.
    tentative: int = 0


@dataclass
class Progress:
    """Shared by a policy and the scheduler: costs so far, and tokens ready to be streamed."""

    forward_passes: int = 0
    cached_tokens: int = 0
    stream: deque[Any] = field(default_factory=deque)


Result = TypeVar("Result")
# It is sent a `LogitsResult` for each `LogitsQuery`, and a `HiddenResult` for each `HiddenQuery`.
Policy = Generator[ForwardRequest, list[Any], Result]
# Its requests go to the draft model, and have one query each. It is sent the result, if any.
Drafting = Generator[ForwardRequest, LogitsResult | None, Result]
# The scheduler calls this to start a job.
Request = Callable[[Progress], Policy[Any]]

"""Scoring the variants that follow one context, in one tree, and no further than is needed."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ...engine.protocol import NODES_KEPT, ForwardRequest, HiddenResult, Policy
from ...tokens.vocabulary import shared_length
from ..context import RequestContext
from ..features import QUESTION_NODES_AT_ONCE, FeatureExtractor, merged
from ..scorer import CandidateScorer
from .branches import Branch
from .pruning import to_finish
from .variants import Scores, Stakes

_FEWEST_TO_FINISH = 4  # In the first round. It doubles with each, so that there are few.


class Reading:
    """One variant about one input. A large one is scored in rounds: the starts, and then ends.

    `stakes` is called after the first. Without it, every label is scored to its end.
    """

    def __init__(
        self, ctx: RequestContext, branch: Branch, stakes: Callable[[], Stakes] | None
    ) -> None:
        self.branch = branch
        self.scorer = CandidateScorer(ctx, dict(enumerate(branch.spellings)))
        self._find_stakes = stakes
        self._stakes: Stakes | None = None
        self._starts: list[float] = []

    def first_nodes(self) -> set[int]:
        scorer = self.scorer
        return scorer.forks() if self.branch.is_large else scorer.nodes_for(scorer.paths)

    def next_nodes(self, round: int) -> set[int]:
        scorer = self.scorer
        if not round:
            self._starts = list(scorer.logprobs().values())
            self._stakes = self._find_stakes() if self._find_stakes else None
        if not self._stakes:
            return scorer.nodes_for(scorer.paths)
        scores = self._stakes.offsets + self._stakes.weight * self._most(self._stakes)
        return scorer.nodes_for(to_finish(scores, self._costs(), _FEWEST_TO_FINISH << round))

    def scores(self) -> Scores:
        if not self._stakes:
            return Scores(list(self.scorer.logprobs().values()), self._starts)
        halved = np.where(self._costs(), math.log(2) / self._stakes.weight, 0)
        return Scores((self._most(self._stakes) - halved).tolist(), self._starts)

    def _most(self, stakes: Stakes) -> np.ndarray:
        return np.minimum(list(self.scorer.logprobs().values()), stakes.rests + self._starts)

    def _costs(self) -> np.ndarray:
        return np.array([len(self.scorer.unscored(key)) for key in self.scorer.paths])


def score(
    context: list[int], readings: Sequence[Reading], extractor: FeatureExtractor | None
) -> Policy[tuple[HiddenResult, int]]:
    """Every reading branches from `context`. Also returns how many tokens their prompts have."""
    suffixes = extractor.suffixes if extractor else []
    stems = sorted({*suffixes, *(each.branch.stem for each in readings)})
    # What all stems share is a plain sequence. Each keeps a token, to be a branch at all.
    shared = min(shared_length(stems[0], stems[-1]), min(map(len, stems)) - 1)
    trunk = [*context, *stems[0][:shared]]
    fed = sum(len(b) - shared_length(a, b) for a, b in itertools.pairwise([(), *stems]))
    depth = max(each.branch.depth for each in readings)
    size = fed - shared + sum(each.branch.size for each in readings)
    keep = NODES_KEPT if any(each.branch.is_large for each in readings) else 0
    reserve = min(size, max(keep, 2 * depth) + QUESTION_NODES_AT_ONCE)
    request = ForwardRequest(trunk, [], reserve, keep=keep, nodes_at_once=QUESTION_NODES_AT_ONCE)

    hidden: HiddenResult = {}
    hidden_queries = extractor.queries(context, shared) if extractor else []
    wanted = {each: each.first_nodes() for each in readings}
    for round in itertools.count():
        queries = [
            query
            for each, nodes in wanted.items()
            for query in each.scorer.forward(trunk, nodes, each.branch.stem[shared:]).queries
        ]
        results = iter((yield dataclasses.replace(request, queries=[*hidden_queries, *queries])))
        hidden |= merged(itertools.islice(results, len(hidden_queries)))
        for each in wanted:
            each.scorer.add_results(results)
        hidden_queries = []
        wanted = {each: nodes for each in wanted if (nodes := each.next_nodes(round))}
        if not wanted:
            break
    return hidden, len(context) + fed

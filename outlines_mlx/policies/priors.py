"""Correcting for how much the model likes a choice whatever the input."""

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from ..origins import OF_A_ROW
from ..results import Completion, Ranking
from ..results.logspace import log_sum, softmax


def prior_scores(prior: Mapping[Any, float] | None, choices: Mapping[str, Any]) -> list[float]:
    if prior is None:
        return [0.0] * len(choices)
    by_text = {str(getattr(choice, "value", choice)): score for choice, score in prior.items()}
    scores = []
    for text, value in choices.items():
        if text not in by_text and (name := str(getattr(value, "value", value))) in by_text:
            by_text[text] = by_text[name]  # In JSON, the text of a string has quotes.
        if text not in by_text:
            keys = reprlib.repr(list(by_text))
            raise ValueError(f"the prior has no score for the choice {text!r}; its keys are {keys}")
        try:
            scores.append(float(by_text[text]))
        except (TypeError, ValueError):
            scores.append(math.nan)
        if not math.isfinite(scores[-1]):
            raise ValueError(f"the prior of {text!r} must be a number, not {by_text[text]!r}")
    return scores


def with_prior(
    ranking: Ranking, prior: Mapping[str, float], k: int | None, stamp: Mapping[str, object]
) -> Ranking:
    """A complete ranking without a prior, as `rank` makes it with one. Its origin gets `stamp`."""

    def stamped(completion: Completion) -> Completion:
        origin = sorted({**completion._origin, **stamp}.items(), key=lambda it: it[0] in OF_A_ROW)
        return dataclasses.replace(completion, _origin=dict(origin))

    scores = [each.score - prior[each.text] for each in ranking]
    k = min(k or len(ranking), len(ranking))
    shares: list[Any] = softmax(scores) if k == len(ranking) else [None] * len(ranking)
    candidates = [
        dataclasses.replace(
            each, score=score, probability=share, completion=stamped(each.completion)
        )
        for each, score, share in zip(ranking, scores, shares, strict=True)
    ]
    best = sorted(candidates, key=lambda each: -each.score)[:k]
    listed = math.exp(log_sum(each.logprob for each in best))
    return Ranking(tuple(best), min(listed, ranking.coverage), ranking.exact)


def mean_scores(rankings: Iterable[Ranking]) -> dict[str, float]:
    totals: dict[str, tuple[float, int]] = {}
    for ranking in rankings:
        for candidate in ranking:
            total, count = totals.get(candidate.text, (0.0, 0))
            totals[candidate.text] = total + candidate.score, count + 1
    # A choice that the model rules out somewhere has no mean, and is left as it is.
    return {text: total / n if math.isfinite(total) else 0.0 for text, (total, n) in totals.items()}

"""`--prior batch`: each choice's mean score over a sample of the input."""

import json
import random
import statistics
import zlib
from collections.abc import Iterator

from ..results import Ranking
from . import progress, sharing
from .failures import CommandError
from .ranks import Ranks
from .source import Source
from .tasks import Choice

SAMPLE_ROWS = 1000
_SEED = 0


class Sample:
    """Keeps the sample's rankings, compressed, so that the job need not compute them again.

    `Model.estimate_prior` gives the same means, but discards the rankings and stops at a bad row.
    """

    def __init__(self) -> None:
        self._rankings: dict[int, bytes] = {}
        self._prior: dict[str, float] = {}

    def estimate(self, task: Choice, source: Source, ranks: Ranks) -> dict[str, float]:
        count = min(SAMPLE_ROWS, source.total)
        chosen = set(random.Random(_SEED).sample(range(source.total), count))

        def own_scores() -> Iterator[dict[str, float] | None]:
            entries = (e for e in source if e.number in chosen and ranks.owns(e.number))
            for entry, outcome in sharing.outcomes(task, entries):
                if isinstance(outcome, Ranking):
                    stored = json.dumps(outcome.to_dict()).encode()
                    self._rankings[entry.number] = zlib.compress(stored)
                    yield {each.text: each.score for each in outcome}
                else:
                    yield None

        usable = []
        with progress.meter("prior", count, shown=ranks.leads) as count_one:
            for scores in sharing.in_order(ranks, sorted(chosen), own_scores()):
                if scores:
                    usable.append(scores)
                count_one()
        if len(usable) < 2:
            raise CommandError(
                f"--prior batch needs at least two rows that can be ranked, and found {len(usable)}"
            )
        self._prior = {text: statistics.fmean(row[text] for row in usable) for text in task.choices}
        return self._prior

    def ranking(self, number: int) -> Ranking | None:
        """The ranking of a sampled row under the estimated prior."""
        if number not in self._rankings:
            return None
        from ..policies.priors import with_prior  # It imports MLX.

        plain = Ranking.from_dict(json.loads(zlib.decompress(self._rankings.pop(number))))
        return with_prior(plain, self._prior, k=None)

"""Reading pooled hidden states of a text, and of the ends of some suffixes after it."""

from collections.abc import Iterable

from ..engine.protocol import Feature, ForwardRequest, HiddenQuery, HiddenResult, Policy
from ..tokens.vocabulary import shared_length

# Questions are long branches, so their trees grow in larger chunks than those of short labels.
QUESTION_NODES_AT_ONCE = 1024


class FeatureExtractor:
    """A context is `prefix`, which is left out of the pooling, and then a text."""

    def __init__(self, features: Iterable[Feature], prefix: list[int]) -> None:
        self._prefix = prefix
        distinct = dict.fromkeys(features)
        self.suffixes = sorted({it.suffix for it in distinct if it.suffix})
        self._by_suffix = {
            suffix: tuple(it for it in distinct if it.suffix == suffix)
            for suffix in [(), *sorted(self.suffixes, key=len)]
        }

    def extract(self, context: list[int]) -> Policy[HiddenResult]:
        """In passes that exit after the last layer that is read."""
        first, last = min(self.suffixes, default=()), max(self.suffixes, default=())
        shared = shared_length(first, last)
        forward = ForwardRequest(
            [*context, *first[:shared]],
            self.queries(context, shared),
            reserve=sum(len(suffix) - shared for suffix in self.suffixes),
            nodes_at_once=QUESTION_NODES_AT_ONCE,
        )
        return merged((yield forward))

    def queries(self, context: list[int], shared: int) -> list[HiddenQuery]:
        """For a request whose tokens are `context` and the first `shared` of every suffix."""
        # The text's first characters may have joined a token of the prefix.
        start = len(self._prefix) if context[: len(self._prefix)] == self._prefix else 0
        return [
            HiddenQuery(len(context) + len(suffix), suffix[shared:], features)
            if suffix
            else HiddenQuery(len(context), (), features, span=len(context) - start)
            for suffix, features in self._by_suffix.items()
        ]


def merged(results: Iterable[HiddenResult]) -> HiddenResult:
    return {feature: vector for result in results for feature, vector in result.items()}

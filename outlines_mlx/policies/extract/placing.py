"""Which of a value's mentions was meant."""

import re
from collections.abc import Iterable, Sequence

from ...results.sources import CharRange

_CUE_LENGTH = 60  # characters
_LINE_COST = 200  # characters
_WORDS = re.compile(r"[A-Z]?[^\W\d_A-Z]{3,}|[A-Z]{3,}(?![a-z])")


class Taken(set[int]):
    """The offsets of the characters that are in use."""

    def take(self, spans: Iterable[CharRange]) -> None:
        self.update(*(range(*span) for span in spans))

    def overlaps(self, span: CharRange) -> bool:
        return not self.isdisjoint(range(*span))


def by_cues(text: str, spans: Sequence[CharRange], name: str, description: str) -> list[CharRange]:
    """First those that the field's own words lead up to, as "Total due:" does. Nearer is better."""
    weights = {word.lower(): 1 for word in _WORDS.findall(description) if len(word) > 3}
    weights |= {word.lower(): 2 for word in _WORDS.findall(name)}

    def cues(span: CharRange) -> float:
        before = text[max(0, span[0] - _CUE_LENGTH) : span[0]].rstrip().rpartition("\n")[2].lower()
        return sum(
            weight / (1 + (len(before) - before.rfind(word)) / _CUE_LENGTH)
            for word, weight in weights.items()
            if word in before
        )

    return sorted(spans, key=cues, reverse=True)


def together(text: str, mentions: Sequence[Sequence[CharRange]], taken: Taken) -> list[CharRange]:
    """One of the `mentions` of each value of an item: not `taken`, and as close as can be."""

    def distance(first: CharRange, second: CharRange) -> int:
        start, end = sorted((first[0], second[0]))
        return end - start + _LINE_COST * text.count("\n", start, end)

    def around(anchor: CharRange) -> tuple[tuple[int, int, bool], list[CharRange]]:
        places: dict[int, CharRange] = {}
        own, shared = Taken(), 0
        for index in order:
            cost, _, places[index] = min(
                (2 * taken.overlaps(span) + own.overlaps(span), distance(anchor, span), span)
                for span in (mentions[index] if places else [anchor])
            )
            own.take([places[index]])
            shared += cost
        spread = sum(distance(anchor, span) for span in places.values())
        return (shared, spread, anchor[0] < last), [places[index] for index in sorted(places)]

    last = max(taken, default=0)
    order = sorted(range(len(mentions)), key=lambda index: len(mentions[index]))
    return min(map(around, mentions[order[0]]))[1] if mentions else []

"""The places that a list's items take."""

from collections.abc import Iterable, Sequence

from ...results.sources import CharRange

_LINE_COST = 200  # characters


class Taken(set[int]):
    """The offsets of the characters that are in use."""

    def take(self, spans: Iterable[CharRange]) -> None:
        self.update(*(range(*span) for span in spans))

    def overlaps(self, span: CharRange) -> bool:
        return not self.isdisjoint(range(*span))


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

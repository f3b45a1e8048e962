"""One reading from those of several windows."""

import dataclasses
from collections.abc import Sequence

from .placing import Taken
from .prompts import Window
from .readings import Candidate, Choice, Item, Items, identity
from .shapes import Leaf, List


def merge_choices(leaf: Leaf, choices: Sequence[Choice]) -> Choice:
    """A value counts as in the window that is surest of it. Other windows' values count against it.

    Most windows are silent on a field, so their nulls count for nothing.
    """
    if len(choices) == 1:
        return choices[0]
    best: dict[object, Candidate] = {}
    rivals: dict[object, float] = {}
    for each in sorted((it for own in choices for it in own.candidates), key=lambda it: -it.share):
        known = best.setdefault(each.key, dataclasses.replace(each))
        known.spans = list(dict.fromkeys(known.spans + each.spans))
    # One window's "true" is no conflict with the "false" of those that have nothing on it.
    if set(map(repr, leaf.labels)) == {"False", "True"} and len(best) == 2:
        yes, no = best["true",], best["false",]
        no.share = min(no.share, 1 - yes.share)
    for choice in choices:
        if not choice.is_absent:
            key = choice.candidates[0].key
            rivals[key] = best[key].share
    for key, each in best.items():
        against = sum(share for other, share in rivals.items() if other != key)
        each.certainty *= each.share / (each.share + against) if against else 1.0
    found = sorted(best.values(), key=lambda it: (it.key not in rivals, -it.share))
    surest = max(choices, key=lambda it: (not it.is_absent, it.best_share))
    return Choice(found, surest.null, surest.discount)


def merge_items(shape: List, lists: Sequence[Items], windows: Sequence[Window]) -> Items:
    """Of items at one place, that of the window which saw most around it."""
    if len(lists) == 1:
        return lists[0]

    def margin(item: Item, window: Window) -> int:
        return min((min(a - window.start, window.end - b) for a, b in item.places), default=0)

    found = [
        (margin(item, window), item)
        for own, window in zip(lists, windows, strict=True)
        for item in own.items
    ]
    kept: list[Item] = []
    taken = Taken()
    for _, item in sorted(found, key=lambda it: (it[1].share <= 0.5, -it[0])):
        is_wanted = item.share > 0.5 or len(kept) < shape.least
        if is_wanted and not any(map(taken.overlaps, item.places)):
            kept.append(item)
            taken.take(item.places)
    kept.sort(key=lambda item: min(item.places, default=(0, 0)))
    if shape.is_set or not taken:
        firsts = {identity(item.reading): item for item in reversed(kept)}
        kept = [item for item in kept if firsts[identity(item.reading)] is item]
    end = min(own.end for own in lists)
    if len(kept) > shape.most:
        surest = sorted(kept, key=lambda item: -item.share)
        end, dropped = 1 - surest[int(shape.most)].share, set(map(id, surest[int(shape.most) :]))
        kept = [item for item in kept if id(item) not in dropped]
    return Items(kept, end)

"""Reading a list, item by item. Each needs a place of its own, so the list ends."""

import json

from ...engine.protocol import Policy
from ...results.sources import CharRange
from ..context import RequestContext
from ..pointing import INVENTED_AS_NULL
from .placing import Taken, together
from .readings import (
    Candidate,
    Choice,
    Item,
    Items,
    Reading,
    absence,
    choices_in,
    identity,
    is_null,
)
from .shapes import MOMENTS, Leaf, List, Record, Shape, leaves
from .values import Accepts, ValueReader

# Items in the model's own words have no places to run out of.
_MOST_UNPLACED = 50
# The model must be this sure of a value for it to share a place, as rows share their heading.
_SURE = 0.5
# What is left of the confidence of a value on another item's line. That line may only be wrapped.
_BORROWED = 0.5


class ListReader:
    """For one list in one window, with the lists inside it."""

    def __init__(
        self,
        ctx: RequestContext,
        values: ValueReader,
        text: str,
        prompt: list[int],
        reply: str,
        is_answer: Accepts,
    ) -> None:
        self._ctx, self._values, self._text = ctx, values, text
        self._prompt, self._reply, self._is_answer = prompt, reply, is_answer
        self._taken = Taken()

    def read(self, shape: List) -> Policy[Items]:
        found, opening = Items(), self._reply
        written: list[str] = []
        is_placed = any(leaf.kind not in ("free", "label") for leaf in leaves(shape))
        while True:
            on = yield from self._values.goes_on(self._prompt, self._reply, not written)
            is_needed = len(found.items) < shape.least
            is_full = not is_placed and len(found.items) >= max(shape.least, _MOST_UNPLACED)
            found.end = 1 - on
            if is_full or len(found.items) >= shape.most or not (on > 0.5 or is_needed):
                break
            self._reply += ", " if written else "["
            start = len(self._reply)
            item = yield from self._item(shape, found, on)
            if not item or not (item.share > 0.5 or is_needed):
                break
            found.items.append(item)
            # A model goes on with a list that it should not have begun, and is sure of it.
            item.share = min(item.share, found.items[0].share)
            self._taken.take(item.places)
            written.append(self._reply[start:])
            self._reply = self._within_context(opening, written)
        self._reply = f"{opening}[{', '.join(written)}]"
        _in_any_order(found.items)
        _doubt_borrowed(found.items, self._text)
        return found

    def _within_context(self, opening: str, written: list[str]) -> str:
        """The reply so far. The earliest items give way, to leave room for a long one."""
        while True:
            reply = f"{opening}[{', '.join(written)}"
            size = len(self._ctx.vocabulary.encode(reply.encode()))
            if len(written) == 1 or self._ctx.room(len(self._prompt) + 2 * size) > 0:
                return reply
            del written[: len(written) // 2]

    def _item(self, shape: List, found: Items, on: float) -> Policy[Item | None]:
        draft = _Draft(shape, found, self._text, self._taken)
        reading = yield from self._fill(shape.item, draft)
        if reading is None or not any(it.candidates for it in choices_in(reading)):
            return None
        if shape.is_set and any(identity(reading) == identity(it.reading) for it in found.items):
            return None
        if (places := draft.settle()) is None:
            return None
        # As null does, the list's end competes with whole values: any of them may come next.
        weighed = (it for leaf, it in draft.picks if leaf.kind not in ("free", *MOMENTS))
        first = min(1.0, next((it.probability for it in weighed), 1.0))
        end = 1 - on + on * INVENTED_AS_NULL * (1 - first)
        return Item(reading, on * first / (on * first + end) if on * first else 0.0, places)

    def _fill(self, shape: Shape, draft: "_Draft") -> Policy[Reading | None]:
        """None if the window has nothing left for a value that is required."""
        if isinstance(shape, List):
            items = yield from self.read(shape)
            draft.has_inner_places |= any(item.places for item in items.items)
            return items
        if isinstance(shape, Leaf):
            return (yield from self._value(shape, draft))
        assert isinstance(shape, Record)
        members: dict[str, Reading] = {}
        before, picked = self._reply, draft.picks
        for name, member in shape.members.items():
            self._reply += f"{', ' if members else '{'}{json.dumps(name, ensure_ascii=False)}: "
            if (reading := (yield from self._fill(member, draft))) is None:
                break
            members[name] = reading
        self._reply += "}"
        is_whole = len(members) == len(shape.members)
        if shape.may_be_absent and (not is_whole or is_null(shape, members)):
            self._reply = f"{before}null"
            draft.set_picks(picked)
            return Choice([], absence(shape, members) if is_whole else 1.0)
        return members if is_whole else None

    def _value(self, leaf: Leaf, draft: "_Draft") -> Policy[Choice | None]:
        def accepts(candidate: Candidate) -> bool:
            return self._is_answer(candidate) and draft.accepts(leaf, candidate)

        asked = leaf, self._prompt, self._reply
        is_item = self._reply.endswith(("[", ", "))
        choice = yield from self._values.choose(*asked, accepts, draft.is_needed, is_item)
        if leaf.may_be_absent and choice.is_absent:
            self._reply += "null"
            # What the model wanted instead may be in the text, at a place that is taken.
            return Choice([], choice.null, null_certainty=choice.discount)
        if not choice.candidates and draft.places:  # The item is there, and lacks this value.
            choice = yield from self._values.guess(*asked)
        if not choice.candidates:
            return None
        draft.set_picks([*draft.picks, (leaf, choice)])
        self._reply += choice.candidates[0].written
        return choice


def _in_any_order(items: list[Item]) -> None:
    """A value that opens a later item was no rival of this one. Only their order was in doubt."""
    later: set[object] = set()
    for item in reversed(items):
        choice = next((it for it in choices_in(item.reading) if it.candidates), None)
        # A label that opens an object does not say which item that is.
        if choice and (choice is item.reading or choice.candidates[0].spans):
            best, *others = choice.candidates
            choice.candidates = [best, *(it for it in others if it.key not in later)]
            best.share += sum(it.share for it in others if it.key in later)
            later.add(best.key)


def _doubt_borrowed(items: list[Item], text: str) -> None:
    """Models fill a row's empty cell from the next row, and are sure of it."""

    def line(place: CharRange) -> int:
        return text.rfind("\n", 0, place[0])

    placed = [item for item in items if item.places]
    first_lines = {line(item.places[0]) for item in placed}
    for item in placed:
        others = first_lines - {line(item.places[0])}
        for best in (it.candidates[0] for it in choices_in(item.reading) if it.candidates):
            if best.spans and best.spans[0] in item.places and line(best.spans[0]) in others:
                best.certainty *= _BORROWED


class _Draft:
    """The values that an item has so far, and the places that they would take."""

    def __init__(self, shape: List, found: Items, text: str, taken: Taken) -> None:
        self.is_needed = len(found.items) < shape.least
        self.has_inner_places = False
        self._text, self._taken = text, taken
        self._quotes = sum(leaf.kind == "quote" for leaf in leaves(shape))
        is_plain_set = shape.is_set and isinstance(shape.item, Leaf)
        self._known = {identity(it.reading)[0] for it in found.items} if is_plain_set else set()
        self.set_picks([])

    def set_picks(self, picks: list[tuple[Leaf, Choice]]) -> None:
        self.picks = picks
        self._placed = [(leaf, it.candidates[0]) for leaf, it in picks if it.candidates[0].spans]
        self.places = together(self._text, [it.spans for _, it in self._placed], self._taken)
        self._own = Taken()
        self._own.take(self.places)

    def accepts(self, leaf: Leaf, candidate: Candidate) -> bool:
        if candidate.caseless_key in self._known:
            return False
        free = [span for span in candidate.spans if not self._taken.overlaps(span)]
        if not candidate.spans or not all(map(self._own.overlaps, free)):
            return True
        if free:  # As the 2 of "2 coffees" is.
            return self.is_needed or candidate.probability > _SURE
        is_heading = leaf.kind == "date" or (leaf.kind == "quote" and self._quotes > 1)
        return is_heading and candidate.probability > _SURE

    def settle(self) -> list[CharRange] | None:
        """Put each value's own place first. None if the item says nothing at a new place."""
        placed, new, kinds = self._placed, [], set()
        for (leaf, pick), place in zip(placed, self.places, strict=True):
            pick.spans = [place, *(span for span in pick.spans if span != place)]
            if not self._taken.overlaps(place):
                new.append(place)
                kinds.add(leaf.kind)
        needs_quote = any(leaf.kind == "quote" for leaf, _ in placed)
        is_new = "quote" in kinds if needs_quote else bool(new or not placed)
        return new if is_new or self.has_inner_places else None

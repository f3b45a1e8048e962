"""A document's windows are read side by side, and so are the fields of each."""

import bisect
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...chat.prompts import Prompt
from ...engine.protocol import ForwardRequest, Policy, Progress
from ...engine.worker import PAUSE
from ...options import Options
from ...results import Extraction, Usage
from ...results.fields import Fields
from ..context import RequestContext
from . import dates
from .assembling import assemble
from .cues import Cues
from .lists import ListReader
from .lockstep import in_lockstep
from .mentions import Mention
from .merging import merge_choices, merge_items
from .numbers import numbers
from .prompts import Prompts, Source, Window
from .readings import Choice, Reading, is_null
from .shapes import Keys, Leaf, List, Record, RecordType, leaves, slots
from .values import ValueReader

# They fill a GPU's passes, and more would only take memory.
_WINDOWS_AT_ONCE = 8
_LONG_TEXT = 5_000  # characters, which take some tens of milliseconds to search.


class RecordReader:
    def __init__(self, record_type: RecordType, prompts: Prompts, day_first: bool | None) -> None:
        self._type, self._prompts, self._day_first = record_type, prompts, day_first
        self._slots = dict(slots(record_type.root))

    def extract(
        self, source: Source, progress: Progress, origin: Mapping[str, object]
    ) -> Policy[Extraction]:
        text, windows = source.document.text, source.windows
        if len(text) > _LONG_TEXT:
            yield PAUSE
        read = functools.partial(self._read, text, self._mentions(text))
        by_window = [(yield from read(windows[0], progress))] if len(windows) == 1 else []
        while due := windows[len(by_window) :][:_WINDOWS_AT_ONCE]:
            forks = [functools.partial(read, window) for window in due]
            by_window += yield ForwardRequest([], [], forks=forks)

        record = self._merged(by_window, windows)
        yield from self._fill_in(source, record, progress)

        value, fields, attempts = assemble(self._type, record, source.document)
        stems = sum(map(len, self._prompts.stems.values()))
        written = json.dumps(fields[""].value, ensure_ascii=False).encode()
        usage = Usage(
            prompt_tokens=sum(len(window.tokens) + stems for window in windows),
            cached_tokens=progress.cached_tokens,
            completion_tokens=len(self._prompts.encoder.vocabulary.encode(written)),
            forward_passes=progress.forward_passes,
            attempts=attempts,
        )
        return Extraction(value, text, Fields(fields), usage, origin)

    def _merged(self, by_window: list[list[Reading]], windows: list[Window]) -> dict[str, Any]:
        """The reading of each slot, nested as the record is."""
        record: dict[str, Any] = {}
        for index, (keys, shape) in enumerate(self._slots.items()):
            own: list[Any] = [readings[index] for readings in by_window]
            holder = record
            for key in keys[:-1]:
                holder = holder.setdefault(key, {})
            if isinstance(shape, Leaf):
                holder[keys[-1]] = merge_choices(shape, own)
            else:
                holder[keys[-1]] = merge_items(shape, own, windows)
        return record

    def _mentions(self, text: str) -> dict[str, list[Mention]]:
        """Of the whole document, whose other numbers and dates say how each is to be read."""
        finders = {
            "number": lambda: numbers(text),
            "integer": lambda: numbers(text),
            "date": lambda: dates.dates(text, self._day_first),
            "date-time": lambda: dates.date_times(text, self._day_first),
            "time": lambda: dates.times(text),
        }
        kinds = {leaf.kind for leaf in leaves(self._type.root)} & finders.keys()
        return {kind: sorted(finders[kind](), key=lambda it: it.span) for kind in kinds}

    def _read(
        self, text: str, mentions: dict[str, list[Mention]], window: Window, progress: Progress
    ) -> Policy[list[Reading]]:
        ctx = self._context(window, progress)
        inside = {kind: _inside(own, window) for kind, own in mentions.items()}
        values = ValueReader(ctx, text, window, inside)

        def read(keys: Keys) -> Policy[Reading]:
            shape, reply = self._slots[keys], self._prompts.opening(keys)
            prompt = window.tokens + self._prompts.stems[keys]
            cues = Cues(text, " ".join(keys), shape.description)
            if isinstance(shape, List):
                reader = ListReader(ctx, values, text, prompt, reply, cues.is_answer)
                return (yield from reader.read(shape))
            insists = not shape.may_be_absent
            choice = yield from values.choose(shape, prompt, reply, cues.is_answer, insists)
            cues.weigh(choice, shape.kind == "quote")
            return choice

        return (yield from in_lockstep([read(keys) for keys in self._slots]))

    def _fill_in(self, source: Source, record: dict[str, Any], progress: Progress) -> Policy[None]:
        """Guess the required values for which no window has anything."""
        window, lacking = source.windows[0], list(_lacking(self._type.root, record, ()))
        values = ValueReader(self._context(window, progress), source.document.text, window, {})
        prompts = self._prompts
        written = yield from in_lockstep(
            [
                values.guess(leaf, window.tokens + prompts.stems[keys], prompts.opening(keys))
                for keys, leaf, _ in lacking
            ]
        )
        for (_, _, choice), guess in zip(lacking, written, strict=True):
            choice.candidates = guess.candidates

    def _context(self, window: Window, progress: Progress) -> RequestContext:
        encoder = self._prompts.encoder
        return RequestContext.begin(encoder, Prompt(window.tokens), Options(), progress)


def _inside(mentions: list[Mention], window: Window) -> list[Mention]:
    first, last = (bisect.bisect_left(mentions, at, key=lambda it: it.span[0]) for at in window[:2])
    return [each for each in mentions[first:last] if each.span[1] <= window.end]


def _lacking(
    shape: Record, record: dict[str, Any], keys: Keys
) -> Iterator[tuple[Keys, Leaf, Choice]]:
    for name, member in shape.members.items():
        reading = record[name]
        if isinstance(member, Record) and not is_null(member, reading):
            yield from _lacking(member, reading, (*keys, name))
        elif isinstance(member, Leaf) and not (member.may_be_absent or reading.candidates):
            yield (*keys, name), member, reading

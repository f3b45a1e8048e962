"""The texts of a labelling: in random order, halved, and read once."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..calibration.truths import folded
from ..engine.protocol import Feature
from ..errors import OutlinesMLXError, PromptError, warn
from ..pictures import MARK
from ..questions import Input, input_text
from ..results.decision import digest
from ..tasks import Decide
from . import journal
from .examples import Example
from .reading import Reader, ShowProgress

# More rows would only add to the time that reading takes.
_MAX_ROWS = 10_000
_FEWEST_TEXTS = 10
_READ_AT_ONCE = 64


def draw(task: Decide, inputs: Sequence[Input], seed: int) -> tuple[dict[int, str], int]:
    """Texts by their rows, in random order, and how many rows they stand for."""
    rows = random.Random(seed).sample(range(len(inputs)), min(len(inputs), _MAX_ROWS))
    texts, problems = {}, {}
    for row in rows:
        try:
            if isinstance(given := inputs[row], OutlinesMLXError):  # Its file could not be read.
                raise given
            text = input_text(given)
            if MARK.search(text):
                raise PromptError("a labelling takes no pictures")
            task.encode(text)
            texts[row] = text
        except OutlinesMLXError as error:
            problems[row] = error
    left_out = ""
    if problems:
        first = min(problems)
        left_out = (
            f"leaving out {len(problems):,} rows; the first is row {first}: {problems[first]}"
        )
    halves = list(texts.values())[::2], list(texts.values())[1::2]
    if min(len(set(map(folded, half))) for half in halves) < _FEWEST_TEXTS:
        raise ValueError(
            "; ".join(filter(None, ["too few distinct texts to learn from", left_out]))
        )
    if left_out:
        warn(left_out)
    return texts, round(len(inputs) * len(texts) / len(rows))


class Pool:
    """Only the rows of `teaching` may teach, so that the choice of them leaves `sample` random.

    Rows that repeat a text share its place in the `states`, which begin with the hints'.
    """

    def __init__(self, reader: Reader, texts: dict[int, str]) -> None:
        self.reader, self.texts = reader, texts
        self.teaching, self.sample = list(texts)[::2], list(texts)[1::2]
        self.hints = {name: reader.hints(name) for name in reader.features}
        self._distinct: list[str] = []
        self._places: dict[str, int] = {}
        self.hint_places = {
            name: [self._place(each.text) for each in hints] for name, hints in self.hints.items()
        }
        self.place = {row: self._place(text) for row, text in texts.items()}
        self.candidates = self.distinct(self.teaching)
        self.states: dict[Feature, np.ndarray] = {}

    def _place(self, text: str) -> int:
        place = self._places.setdefault(folded(text), len(self._distinct))
        if place == len(self._distinct):
            self._distinct.append(text)
        return place

    def places(self, rows: Iterable[int]) -> list[int]:
        return [self.place[row] for row in rows]

    def distinct(self, rows: Iterable[int]) -> list[int]:
        """Those that repeat no earlier one."""
        first: dict[int, int] = {}
        for row in rows:
            first.setdefault(self.place[row], row)
        return list(first.values())

    def read(self, show: ShowProgress, kept_in: Path | None = None) -> None:
        """All that is not `kept_in` that file already, to which it is added."""
        reader, total = self.reader, len(self._distinct)
        reader.check(self._examples(0, 1)[0], total)
        if not reader.everything:
            raise ValueError("a labelling needs hidden states or an encoder; name an encoder")
        chunks: list[list[np.ndarray]] = []
        if kept_in:
            chunks += journal.features_in(kept_in, self._key, len(reader.everything))

        def places_read(done: int) -> Iterator[int]:
            for start in range(done, total, _READ_AT_ONCE):
                chunks.append(list(reader.read(self._examples(start, _READ_AT_ONCE)).values()))
                if kept_in:
                    journal.append_features(kept_in, chunks[-1])
                yield from range(start, min(start + _READ_AT_ONCE, total))

        if (done := sum(len(chunk[0]) for chunk in chunks)) < total:
            list(show(places_read(done), "reading", total - done, "row"))
        for feature in reader.everything:  # Each is freed as it is joined.
            self.states[feature] = np.concatenate([chunk.pop(0) for chunk in chunks])

    def save(self, path: Path) -> None:
        journal.write_features(path, self._key, self.states.values())

    @property
    def _key(self) -> str:
        reader = self.reader
        encoder = reader.encoder and reader.encoder.digest
        return digest([reader.task.origin, encoder, reader.everything, self._distinct])

    def _examples(self, start: int, count: int) -> list[Example]:
        texts = itertools.islice(self._distinct, start, start + count)
        return [Example(-1, text, self.reader.task.encode(text), {}) for text in texts]

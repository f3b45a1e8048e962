"""Labellings of made-up rows, whose features and truths are known. No network reads them."""

from typing import NamedTuple

import numpy as np

from outlines_mlx.calibration.guarantees import Promise
from outlines_mlx.engine.protocol import Feature
from outlines_mlx.fitting import Labelling
from outlines_mlx.fitting.pool import Pool
from outlines_mlx.fitting.reading import Reader
from outlines_mlx.questions import Choice
from outlines_mlx.tasks import Decide

FEATURE, WIDTH = Feature(1, "mean"), 12


class World(NamedTuple):
    """Each label's rows scatter around a centre. A share `noise` of labels is drawn anew."""

    shares: tuple = (0.5, 0.3, 0.2)
    distance: float = 3.0
    noise: float = 0.0

    @property
    def labels(self):
        return list("abcdefgh"[: len(self.shares)])

    def draw(self, rng, count):
        kinds, others = rng.choice(len(self.shares), (2, count), p=self.shares)
        vectors = rng.normal(size=(count, WIDTH)) + self.distance * np.eye(WIDTH)[kinds]
        truths = np.where(rng.random(count) < self.noise, others, kinds)
        return vectors, [self.labels[each] for each in truths]


def labelling_of(model, world, vectors, text_of=None, max_error=0.1, min_recall=None):
    """`text_of` has for each row the number of its text, if some repeat."""
    reader = Reader(Decide(model, {"it": Choice("Which?", world.labels)}), None, 1)
    reader.features, reader.everything = {"it": [FEATURE]}, [FEATURE]
    reader.for_familiarity = lambda *_, **__: ((FEATURE,), "Which?")
    text_of = range(len(vectors)) if text_of is None else text_of
    pool = Pool(reader, {row: f"text {number}" for row, number in enumerate(text_of)})
    states = np.zeros((max(pool.place.values()) + 1, WIDTH), np.float16)
    states[pool.places(pool.texts)] = vectors[list(text_of)]
    states[pool.hint_places["it"]] = world.distance / 2 * np.eye(WIDTH)[: len(world.labels)]
    pool.states = {FEATURE: states}
    settings = Promise(max_error, 0.95)._asdict() | {"min_recall": min_recall or {}}
    counts = dict.fromkeys(["rows", "usable"], len(text_of))
    return Labelling(pool, settings | counts | {"teacher": None})


def label(labelling, truths, count):
    rows = labelling.next(count)
    labelling.add({row: truths[row] for row in rows})
    return rows


def answered(decider, vectors):
    """The decider's values for rows with these features, and which it accepts."""
    task, states = decider._task, {FEATURE: vectors}
    part = task.calibration._parts["it"]
    shares = np.exp(part.scaling.logprobs({"head": task.heads["it"].scores(states)}))[:, 0]
    accepted = task.familiarity_test.familiarity.knows(states)
    accepted &= shares.max(axis=1) >= (np.inf if part.threshold is None else part.threshold)
    values = np.array(part.options)[shares.argmax(axis=1)]
    for guarded, least in part.guards.items():
        accepted &= (values == guarded) | (shares[:, part.options.index(guarded)] < least)
    return values, accepted

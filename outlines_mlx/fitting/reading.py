"""Reading labelled texts as features: hidden states of some layers, and any sentence encoder's."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from ..batches import only
from ..compat import host
from ..engine.protocol import Feature, HiddenResult, Policy, Progress
from ..errors import OutlinesMLXError, OutOfMemoryError, warn
from ..policies.features import FeatureExtractor
from ..questions import label_of
from ..running import run_requests
from ..tasks import Decide, Task
from .encoder import EMBEDDING, Encoder
from .examples import Example
from .heads import Head, States
from .task import asked_for_head

T = TypeVar("T")
# Wraps the steps of a stage, given its title, their number and what each step is.
ShowProgress = Callable[[Iterable[T], str, int, str], Iterable[T]]


def show_bar(steps: Iterable[T], title: str, total: int, unit: str) -> Iterable[T]:
    return tqdm(steps, title, total, unit=unit, leave=False, disable=None, delay=2, smoothing=0)


def show_nothing(steps: Iterable[T], *_: object) -> Iterable[T]:
    return steps


class _Extract(Task[HiddenResult]):
    def __init__(self, task: Decide, features: Iterable[Feature]) -> None:
        super().__init__(task.model)
        self._extractor = FeatureExtractor(features, task.prompts.prefix())

    def policy(self, context: list[int], progress: Progress, /) -> Policy[HiddenResult]:
        return self._extractor.extract(context)


class Reader:
    """`features` has those that each question's head may choose from, of about `layers` layers."""

    def __init__(self, task: Decide, encoder: Encoder | None, layers: int) -> None:
        self.task, self.encoder = task, encoder
        self.asked = {name: asked_for_head(it, task.wording) for name, it in task.questions.items()}
        depth = task.model._engine.network.depth
        self._layers = sorted({-(-depth * step // layers) for step in range(1, layers + 1)})
        self._choose_features()

    def _choose_features(self) -> None:
        self.features: dict[str, list[Feature]] = {}
        for name, asked in self.asked.items():
            poolings: Any = ("mean", ()), ("max", ()), ("last", self.task.prompts.suffix(asked))
            self.features[name] = [Feature(n, *each) for n in self._layers for each in poolings]
            if self.encoder:
                self.features[name].append(EMBEDDING)
        self.everything = list(dict.fromkeys(itertools.chain(*self.features.values())))

    def check(self, first: Example, count: int) -> None:
        """Give up the layers if they cannot be read, and refuse `count` rows that would not fit."""
        try:
            if self._layers == [0]:
                raise ValueError("it has no list of layers")
            size = count * sum(each.nbytes for each in self.read([first]).values())
        except OutlinesMLXError:
            raise
        except Exception as error:  # From the code of an architecture, which may raise anything.
            warn(f"no head can be fitted on this network's hidden states ({error})")
            self._layers = []
            self._choose_features()
            return
        if size > host.physical_memory() / 4:
            raise OutOfMemoryError(
                f"the hidden states of these rows would take {size / 1e9:.1f} GB; "
                "fit fewer questions at a time, or on fewer rows"
            )

    def read(
        self,
        rows: Sequence[Example],
        show: ShowProgress = show_nothing,
        features: Collection[Feature] = (),
    ) -> dict[Feature, np.ndarray]:
        """[rows, D] for each feature, or for all, in float16 to save memory."""
        features, stacks = features or self.everything, dict[Feature, np.ndarray]()
        if self.encoder and EMBEDDING in features:
            stacks[EMBEDDING] = self.encoder.embed([each.text for each in rows]).astype(np.float16)
        if hidden := [feature for feature in features if feature != EMBEDDING]:
            # The longest first, for less padding.
            order = sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens))
            extraction = _Extract(self.task, hidden)
            found = results(extraction, extraction.policy, [rows[it].tokens for it in order])
            for index, vectors in zip(order, show(found, "reading", len(rows), "row"), strict=True):
                for feature, vector in vectors.items():
                    if feature not in stacks:
                        stacks[feature] = np.empty((len(rows), len(vector)), np.float16)
                    stacks[feature][index] = vector
        return {feature: stacks[feature] for feature in features}

    def hints(self, name: str) -> list[Example]:
        """Rows that come with the question: its examples, and each option as a text of its own."""
        question = self.task.questions[name]
        pairs = list(question.examples)
        if question.kind in ("choice", "tags"):
            pairs += [
                (about or label_of(option), [option] if question.kind == "tags" else option)
                for option, about in question.options.items()
            ]
        return [Example(-1, text, self.task.encode(text), {name: value}) for text, value in pairs]

    def for_familiarity(
        self, heads: Mapping[str, Head], scores_labels: bool
    ) -> tuple[tuple[Feature, ...], str]:
        """What the test for unfamiliar texts reads, and the words at whose end it does.

        That is the encoder, and three of the layers that run anyway; the first is too sensitive to
        punctuation. The mean over a text shows its topic, and the end what kind of text it is.
        """
        depth = max((head.depth for head in heads.values()), default=0)
        layers = [it for it in self._layers if it <= depth or (scores_labels and not depth)]
        if layers:
            layers = sorted({layers[len(layers) // 3], layers[2 * len(layers) // 3], layers[-1]})
        ended = (name for name, head in heads.items() if any(it.suffix for it in head.features))
        asked = self.asked[next(ended, next(iter(self.asked)))]
        suffix = self.task.prompts.suffix(asked)
        features = [it for n in layers for it in (Feature(n, "mean"), Feature(n, "last", suffix))]
        return (*features, EMBEDDING) if self.encoder else tuple(features), asked


def rows_in(states: States, features: Iterable[Feature], places: Any) -> dict[Feature, np.ndarray]:
    return {feature: states[feature][places] for feature in features}


def results(
    task: Task[Any], policy: Callable[[Any, Progress], Policy[T]], rows: Iterable[Any]
) -> Iterator[T]:
    """The rows are encoded already. The first error is raised."""
    requests = (functools.partial(policy, each) for each in rows)
    return (only([outcome]) for outcome in run_requests(task, requests))

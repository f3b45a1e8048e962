"""A decider as a task: each question is answered by its head, by label scores, or by both."""

import copy
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..calibration import Calibration, reasons
from ..calibration.items import Item, held_back, item_of
from ..engine.protocol import Policy, Progress, Request
from ..errors import OutlinesMLXError
from ..origins import Settings
from ..policies.decide.variants import fill, variants_of
from ..policies.features import FeatureExtractor
from ..questions import Input, Question, Wording, input_text
from ..results import Answer, Decision, Usage
from ..results.decision import digest
from ..tasks import Decide
from .encoder import EMBEDDING, Encoder
from .familiarity import Familiarity
from .heads import Head

# A head reads the question without a longer list than this, which is most of its speed.
_MAX_LISTED = 6


class FamiliarityTest(NamedTuple):
    """The test for unfamiliar texts, with the suffix of its features in words."""

    familiarity: Familiarity
    asked: str


class Encoded(NamedTuple):
    context: list[int]
    embedding: np.ndarray | None


class FittedDecide(Decide):
    """`scored` names the questions whose label scores are used.

    `calibration` is certified on what `predict` gives, and so is set afterwards.
    """

    calibration: Calibration

    def __init__(
        self,
        task: Decide,
        heads: Mapping[str, Head],
        scored: Collection[str],
        familiarity_test: FamiliarityTest | None,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__(task.model, task.questions, task.wording, **_prompt_options(task))
        self.heads, self.familiarity_test, self.encoder = heads, familiarity_test, encoder
        self._scored = narrowed(task, scored).prompts if scored else None
        features = [feature for head in heads.values() for feature in head.features]
        if familiarity_test:
            features += familiarity_test.familiarity.features
        features = [feature for feature in features if feature != EMBEDDING]
        self._extractor = FeatureExtractor(features, self.prompts.prefix()) if features else None

    @property
    def settings(self) -> Settings:
        return super().settings | {"task": "decide", "decider": self._digest}

    @functools.cached_property
    def _digest(self) -> str:
        heads = {name: head.to_dict() for name, head in self.heads.items()}
        return digest([heads, self.calibration._to_dict()])

    def setup(self) -> list[Request]:
        return self._scored.prior_requests() if self._scored else []

    def encode(self, row: Input) -> Any:
        text = input_text(row)
        return self.encode_all([text], [super().encode(text)])[0]

    def encode_all(self, texts: Sequence[str], contexts: Sequence[list[int]]) -> list[Encoded]:
        embeddings = self.encoder.embed(texts) if self.encoder and texts else [None] * len(texts)
        return list(map(Encoded, contexts, embeddings))

    def request(self, row: Any, **own: Any) -> Request:
        """A batch asks for its requests ahead, so the encoder can read many rows in one pass."""
        if not self.encoder:
            return super().request(row, **own)
        try:
            text = input_text(row)
            context, embedding = super().encode(text), self.encoder.embed_later(text)
        except OutlinesMLXError:  # It is raised again when the row starts, and fails that alone.
            return super().request(row, **own)

        def start(progress: Progress) -> Policy[Decision]:
            return (yield from self.policy(Encoded(context, embedding()), progress))

        return start

    def policy(self, encoded: Any, progress: Progress, /) -> Policy[Decision]:
        items, usage = yield from self.predict(encoded, progress)
        return self.calibration._decision(items, usage)

    def predict(self, encoded: Encoded, progress: Progress) -> Policy[tuple[list[Item], Usage]]:
        """The uncalibrated signals of each question."""
        context, embedding = encoded
        answers: Mapping[str, Answer] = {}
        if self._scored:
            decision, hidden = yield from self._scored.decide_and_extract(
                context, progress, self._extractor
            )
            answers, usage = decision, decision.usage
        elif self._extractor:
            hidden = yield from self._extractor.extract(context)
            length = len(context) + sum(map(len, self._extractor.suffixes))
            usage = Usage(length, progress.cached_tokens, 0, progress.forward_passes, 1)
        else:
            hidden, usage = {}, Usage(len(context), 0, 0, 0, 1)
        states = {feature: vector[None] for feature, vector in hidden.items()}
        if embedding is not None:
            states[EMBEDDING] = embedding[None]
        by_head = {name: head.scores(states)[0] for name, head in self.heads.items()}
        items = [
            item_with(name, question, answers.get(name), by_head.get(name))
            for name, question in self.questions.items()
        ]
        if self.familiarity_test and not self.familiarity_test.familiarity.knows(states)[0]:
            items = [held_back(item, reasons.UNFAMILIAR) for item in items]
        return items, usage


def narrowed(task: Decide, names: Iterable[str]) -> Decide:
    """`task` with only some of its questions."""
    questions = {name: task.questions[name] for name in names}
    return Decide(task.model, questions, task.wording, **_prompt_options(task))


def _prompt_options(task: Decide) -> dict[str, Any]:
    return {"chat": task.options.chat, "template_kwargs": task.options.template_kwargs}


def asked_for_head(question: Question, wording: Wording) -> str:
    """The words after the text, at whose end a head may read. Labels replace the examples."""
    question = copy.copy(question)
    question.examples = ()
    if question.kind == "tags" or len(question.options) > _MAX_LISTED:
        return fill(wording.open, question=question.text)
    return variants_of(question, wording)[0].text


def item_with(
    name: str, question: Question, scored: Answer | None, by_head: np.ndarray | None
) -> Item:
    """A head gives all its probability to the options, so alone its coverage is 1."""
    even = dict.fromkeys(question.options, 1 / len(question.options))
    item = item_of(name, scored or Answer(question.kind, even, 1.0))
    signals = {**(item.signals if scored else {})}
    return item._replace(signals=signals if by_head is None else signals | {"head": by_head})

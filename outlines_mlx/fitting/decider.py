"""The `Decider` that `Model.fit` gives, and its file."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from ..batches import collect, lazily, only, rows_of
from ..calibration import Calibration, Drift, Estimate, Report, stored
from ..calibration.items import key_of
from ..engine.protocol import Feature
from ..origins import difference
from ..questions import (
    Choice,
    Input,
    Predicate,
    Question,
    Score,
    Tags,
    Wording,
    label_of,
    question_to_dict,
)
from ..results import Decision
from ..running import arun, run
from ..runtime import Runtime
from ..tasks import Decide
from .encoder import EMBEDDING, Encoder
from .familiarity import Familiarity
from .heads import Head
from .task import FamiliarityTest, FittedDecide

_KINDS = {each.kind: each for each in (Choice, Predicate, Score, Tags)}


class Decider:
    """Answers the questions that it was fitted on, and says which answers are safe to act on."""

    def __init__(
        self, task: FittedDecide, asked: Mapping[str, str], texts: Mapping[int, str]
    ) -> None:
        self._task, self._calibration, self._asked = task, task.calibration, asked
        self._report = dataclasses.replace(task.calibration.report, _texts=texts)

    @property
    def questions(self) -> dict[str, Question]:
        return dict(self._task.questions)

    @property
    def max_error(self) -> float:
        return self._calibration.max_error

    @property
    def report(self) -> Report:
        """How it did on the rows that certified it."""
        return self._report

    @property
    def notes(self) -> list[str]:
        """Where nothing is accepted, or a label holds rows back: why, and what would help."""
        return [*filter(None, [self._report._provenance]), *self._calibration.notes]

    def drift(self) -> Drift:
        """A new watch over a job: `add` each decision to it, and read its `notice`."""
        return self._calibration.drift()

    def shares(self, decisions: Iterable[Decision]) -> dict[str, dict[Any, Estimate]]:
        """By question and value, the share of these rows that truly have it, accepted or not."""
        drift = self.drift()
        for decision in decisions:
            drift.add(decision)
        if not (shares := drift.shares):
            raise ValueError(drift.notice or "shares need some rows, and some that certified")
        return {
            name: {value: shares[name][key_of(value)] for value in question.options}
            for name, question in self._task.questions.items()
        }

    def decide(self, input: Input) -> Decision:
        return only(run(self._task, [input]))

    def decide_batch(
        self, inputs: Iterable[Input], *, return_errors: bool = False
    ) -> list[Decision]:
        """`decide` for each input, with errors as in `Model.complete_batch`."""
        inputs = list(rows_of(inputs))
        return collect(run(self._task, inputs), len(inputs), return_errors)

    def iter_decide(
        self, inputs: Iterable[Input], *, return_errors: bool = False
    ) -> Iterator[Decision]:
        """`decide_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(run(self._task, inputs), return_errors)

    async def adecide(self, input: Input) -> Decision:
        """`decide`, without blocking the event loop. Concurrent calls share passes."""
        return await arun(self._task, input)

    def save(self, path: stored.PathLike) -> None:
        """As JSON, for `Model.load_decider`. It holds none of the labelled texts."""
        task, heads, test = self._task, self._task.heads, self._task.familiarity_test
        content = {
            **({"labels": self._report._provenance} if self._report.teacher else {}),
            **SavedTask.to_dict(task),
            "calibration": self._calibration._to_dict(),
            "heads": {
                name: {"asked": self._asked[name], **heads[name].to_dict()} for name in heads
            },
            "familiarity": test and {"asked": test.asked, **test.familiarity.to_dict()},
            "encoder": task.encoder and task.encoder.to_dict(),
        }
        stored.save(path, "decider", content)

    def __repr__(self) -> str:
        depth, shown = self._task.model._engine.network.depth, []
        for name, part in self._calibration._parts.items():
            signals = ["label scores"] if "scores" in part.signals else []
            if head := self._task.heads.get(name):
                read = [f"{head.depth} of {depth} layers"] if head.depth else []
                read += ["the encoder"] if EMBEDDING in head.features else []
                signals.insert(0, f"a head on {' and '.join(read)}")
            least = "nothing" if part.threshold is None else f"from {part.threshold:.1%}"
            shown.append(f"{name!r} by {' and '.join(signals)}, accepts {least}")
        shown += filter(None, [self._report._provenance])
        return f"Decider(max_error={self.max_error:g}: {'; '.join(shown)})"


class SavedTask(NamedTuple):
    """What a file says of the questions that were asked, and how."""

    questions: dict[str, Question]
    wording: Wording
    options: dict[str, Any]

    @staticmethod
    def to_dict(task: Decide) -> dict[str, Any]:
        return {
            "questions": {name: question_to_dict(it) for name, it in task.questions.items()},
            "wording": dataclasses.asdict(task.wording),
            "chat": task.options.chat,
            "template_kwargs": task.options.template_kwargs,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        questions = {name: _question_from_dict(it) for name, it in content["questions"].items()}
        options = {"chat": content["chat"], "template_kwargs": content["template_kwargs"] or None}
        return cls(questions, Wording(**content["wording"]), options)

    def task(
        self,
        model: Runtime,
        questions: Mapping[str, Question] | None,
        origin: Mapping[str, object],
        path: stored.PathLike,
    ) -> Decide:
        """On `model`, and with the caller's own `questions`, if both are as they were."""
        saved = self.questions
        task = Decide(
            model, saved if questions is None else questions, self.wording, **self.options
        )
        if task.questions.keys() != saved.keys():
            raise ValueError(f"{path} was fitted on other questions: {', '.join(map(repr, saved))}")
        remedy = "use the same, or fit it again"
        if other := difference(origin, task.origin):
            raise ValueError(f"{path} was fitted with another {other}; {remedy}")
        for name, question in task.questions.items():
            # The model sees only labels, but what was learnt goes by the values behind them.
            if _labels(question) != _labels(saved[name]):
                raise ValueError(
                    f"{path} was fitted with other values for the options of {name!r}; {remedy}"
                )
        return task


def load_decider(
    model: Runtime, path: stored.PathLike, questions: Mapping[str, Question] | None
) -> Decider:
    with stored.opened(path, "decider") as content:
        calibration = Calibration._from_dict(content["calibration"])
        saved = SavedTask.from_dict(content)
        asked = {name: str(head["asked"]) for name, head in content["heads"].items()}
        heads = {name: Head.from_dict(head) for name, head in content["heads"].items()}
        if test := content["familiarity"]:
            test = FamiliarityTest(Familiarity.from_dict(test), str(test["asked"]))

    task = saved.task(model, questions, calibration._made_with, path)
    for name, head in heads.items():
        heads[name] = head._replace(features=_with_suffix(head.features, task, asked[name]))
    if test:
        features = _with_suffix(test.familiarity.features, task, test.asked)
        test = test._replace(familiarity=test.familiarity._replace(features=features))
    encoder = Encoder.from_dict(content["encoder"]) if content.get("encoder") else None
    scored = [name for name, part in calibration._parts.items() if "scores" in part.signals]
    fitted = FittedDecide(task, heads, scored, test, encoder)
    fitted.calibration = calibration
    return Decider(fitted, asked, {})


def _with_suffix(features: Iterable[Feature], task: Decide, asked: str) -> tuple[Feature, ...]:
    """A file holds the words of a suffix, and not its tokens."""
    suffix = task.prompts.suffix(asked)
    return tuple(it._replace(suffix=suffix) if it.pooling == "last" else it for it in features)


def _labels(question: Question) -> dict[str, str]:
    return {key_of(value): label_of(value) for value in question.options}


def _question_from_dict(stored: Mapping[str, Any]) -> Question:
    options = {_option(each): each["description"] for each in stored["options"]}
    return _KINDS[stored["kind"]](stored["text"], options, examples=stored["examples"])


def _option(stored: Mapping[str, Any]) -> Any:
    """A number that had a name gets it back, in a member that is equal to the number."""
    value = stored["value"]
    if "name" not in stored or isinstance(value, str):
        return value
    new_enum: Any = enum.Enum
    return new_enum("Option", {stored["name"]: value}, type=type(value + 0))(value)

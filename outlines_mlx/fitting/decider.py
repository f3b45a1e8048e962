"""The `Decider` that `Model.fit` gives, and its file."""

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..batches import collect, lazily, only, rows_of
from ..calibration import Calibration, Drift, Report, stored
from ..calibration.items import key_of
from ..engine.hidden import Tap
from ..errors import OutlinesMLXError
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
from ..runtime import Runtime
from ..tasks import Decide
from .familiarity import Familiarity
from .heads import Head
from .predictor import Predictor, Watch
from .reading import Reader

_KINDS = {each.kind: each for each in (Choice, Predicate, Score, Tags)}


class Decider:
    """Answers the questions that it was fitted on, and says which answers are safe to act on."""

    def __init__(
        self,
        predictor: Predictor,
        calibration: Calibration,
        asked: Mapping[str, str],
        texts: Mapping[int, str],
    ) -> None:
        self._predictor, self._calibration, self._asked = predictor, calibration, asked
        self._report = dataclasses.replace(calibration.report, _texts=texts)

    @property
    def questions(self) -> dict[str, Question]:
        return dict(self._predictor.reader.questions)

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
        return self._calibration.notes

    def drift(self) -> Drift:
        """A new watch over a job: `add` each decision to it, and read its `notice`."""
        return self._calibration.drift()

    def decide(self, input: Input) -> Decision:
        return only(self._decide([input]))

    def decide_batch(
        self, inputs: Iterable[Input], *, return_errors: bool = False
    ) -> list[Decision]:
        """`decide` for each input, with errors as in `Model.complete_batch`."""
        inputs = list(rows_of(inputs))
        return collect(self._decide(inputs), len(inputs), return_errors)

    def iter_decide(
        self, inputs: Iterable[Input], *, return_errors: bool = False
    ) -> Iterator[Decision]:
        """`decide_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(self._decide(rows_of(inputs)), return_errors)

    def _decide(self, inputs: Iterable[Input]) -> Iterator[Decision | Exception]:
        predictor, upcoming = self._predictor, map(self._tokens, inputs)
        while texts := list(itertools.islice(upcoming, predictor.rows_at_once)):
            predictions = iter(predictor.predict([it for it in texts if isinstance(it, list)]))
            for text in texts:
                outcome = text if isinstance(text, Exception) else next(predictions)
                if isinstance(outcome, Exception):
                    yield outcome
                else:
                    yield self._calibration._decision(outcome.items, outcome.usage)

    def _tokens(self, given: Input) -> list[int] | Exception:
        try:
            return self._predictor.reader.tokens(given)
        except OutlinesMLXError as error:
            return error

    def save(self, path: stored.PathLike) -> None:
        """As JSON, for `Model.load_decider`. It holds none of the labelled texts."""
        reader, heads = self._predictor.reader, self._predictor.heads
        watch = self._predictor.watch
        content = {
            "questions": {name: question_to_dict(it) for name, it in reader.questions.items()},
            "wording": dataclasses.asdict(reader.wording),
            "chat": reader.options.chat,
            "template_kwargs": reader.options.template_kwargs,
            "calibration": self._calibration._to_dict(),
            "heads": {
                name: {"asked": self._asked[name], **heads[name].to_dict()} for name in heads
            },
            "familiarity": watch and _watch_to_dict(watch),
        }
        stored.save(path, "decider", content)

    def __repr__(self) -> str:
        depth, shown = self._predictor.reader.engine.network.depth, []
        for name, part in self._calibration._parts.items():
            sources = ["label scores"] if "scores" in part.signals else []
            if head := self._predictor.heads.get(name):
                sources.insert(
                    0, f"a head on {max(it.layer for it in head.taps)} of {depth} layers"
                )
            least = "nothing" if part.threshold is None else f"from {part.threshold:.1%}"
            shown.append(f"{name!r} by {' and '.join(sources)}, accepts {least}")
        return f"Decider(max_error={self.max_error:g}: {'; '.join(shown)})"


def load_decider(
    model: Runtime, path: stored.PathLike, questions: Mapping[str, Question] | None
) -> Decider:
    with stored.opened(path, "decider") as content:
        calibration = Calibration._from_dict(content["calibration"])
        saved = {name: _question_from_dict(it) for name, it in content["questions"].items()}
        wording = Wording(**content["wording"])
        options = {"chat": content["chat"], "template_kwargs": content["template_kwargs"] or None}
        asked = {name: str(head["asked"]) for name, head in content["heads"].items()}
        heads = {name: Head.from_dict(head) for name, head in content["heads"].items()}
        watch = content["familiarity"] and _watch_from_dict(content["familiarity"])

    reader = Reader(Decide(model, saved if questions is None else questions, wording, **options))
    if reader.questions.keys() != saved.keys():
        raise ValueError(f"{path} was fitted on other questions: {', '.join(map(repr, saved))}")
    if other := difference(calibration._made_with, reader.whole.origin):
        raise ValueError(f"{path} was fitted with another {other}; use the same, or fit it again")
    for name, question in reader.questions.items():
        # The model sees only labels, but what was learnt goes by the values behind them.
        if _labels(question) != _labels(saved[name]):
            raise ValueError(
                f"{path} was fitted with other values for the options of {name!r}; "
                "use the same, or fit it again"
            )
    for name, head in heads.items():
        heads[name] = head._replace(taps=_ending_in(head.taps, reader.whole.ending(asked[name])))
    if watch:
        watch = watch._replace(taps=_ending_in(watch.taps, reader.whole.ending(watch.asked)))
    scored = [name for name, part in calibration._parts.items() if "scores" in part.signals]
    return Decider(Predictor(reader, heads, scored, watch), calibration, asked, {})


def _ending_in(taps: Iterable[Tap], ending: tuple[int, ...]) -> tuple[Tap, ...]:
    return tuple(tap._replace(ending=ending) if tap.pooling == "last" else tap for tap in taps)


def _watch_to_dict(watch: Watch) -> dict[str, Any]:
    taps = [tap[:2] for tap in watch.taps]
    return {"asked": watch.asked, "taps": taps, **watch.familiarity.to_dict()}


def _watch_from_dict(stored: Mapping[str, Any]) -> Watch:
    taps = tuple(Tap(int(layer), pooling) for layer, pooling in stored["taps"])
    return Watch(Familiarity.from_dict(stored), taps, str(stored["asked"]))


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

"""`calibrate`, and the `Calibration` that it gives."""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np

from ..errors import warn
from ..results import Answer, Completion, Decision, Ranking
from ..results.decision import named_origins
from . import stored
from .calibrator import Calibrator
from .guarantees import DEFAULT, Promise
from .items import Calibrated, Item, Result, items_of, type_of
from .report import Report
from .truths import Labelled, Pairs, by_part, is_complete, label, paired, warn_of_rare_classes

# A temperature and biases take few rows to fit, and a promise takes many to certify.
_FITTING_SHARE = 0.3
_FEWEST_ROWS = 10
_CALLED = {"answer": "Rankings or Answers", "decision": "Decisions", "record": "JSON Completions"}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """Fitted probabilities with a certified threshold, for each question or field.

    `report` evaluates it on the rows that certified it.
    """

    max_error: float
    confidence: float
    report: Report
    _type: str
    _parts: Mapping[str, Calibrator]
    # Digests of what produced the results, and for a file job its flags.
    _made_with: Mapping[str, object]

    @property
    def thresholds(self) -> dict[str, float | None]:
        """The least confidence that is accepted, by question or field. `None`: nothing is."""
        return {name: part.threshold for name, part in self._parts.items()}

    @property
    def notes(self) -> list[str]:
        """For each question or field of which nothing is accepted: why, and what would help."""
        return [
            f"{name + ': ' if name else ''}nothing is accepted: {part.note}"
            for name, part in self._parts.items()
            if part.note
        ]

    @overload
    def apply(self, result: Ranking | Answer) -> Answer: ...
    @overload
    def apply(self, result: Decision) -> Decision: ...
    @overload
    def apply(self, result: Completion) -> dict[str, Answer]: ...
    def apply(self, result: Result) -> Calibrated:
        """The result with fitted probabilities, and with `accepted` and `plausible`.

        Of a JSON completion, the answers by JSON Pointer, for the values that hold no others.
        """
        kind, items = type_of(result), items_of(result)
        _check_raw(items)
        try:
            self._check(kind, items, origin_of(result))
        except ValueError as error:
            raise ValueError(f"the calibration does not fit this result: {error}") from None
        answers = {item.name: self._answer(item) for item in items}
        if isinstance(result, Decision):
            return Decision(answers, result.usage)
        return answers if kind == "record" else answers[""]

    def _check(self, kind: str, items: Sequence[Item], origin: Mapping[str, object]) -> None:
        if kind != self._type:
            raise ValueError(f"it was made for {_CALLED[self._type]}")
        unknown = [item.name for item in items if item.part not in self._parts]
        # An optional field may be missing from all the labelled rows, but not every field.
        if unknown and (kind != "record" or len(unknown) == len(items)):
            names = reprlib.repr(list(self._parts))
            raise ValueError(f"it was made for {names}, and not for {unknown[0]!r}")
        for item in items:
            if item.part in self._parts:
                self._parts[item.part].check(item)
        if other := stored.difference(self._made_with, origin):
            raise ValueError(f"it was made with another {other}")

    def _answer(self, item: Item) -> Answer:
        if item.part in self._parts:
            return self._parts[item.part].apply(item)
        return dataclasses.replace(item.answer, accepted=False)

    def save(self, path: stored.PathLike) -> None:
        """As JSON, for `load_calibration`. It holds no input texts."""
        stored.save(path, "calibration", self._to_dict())

    def _to_dict(self) -> dict[str, Any]:
        return {
            "max_error": self.max_error,
            "confidence": self.confidence,
            "results": self._type,
            "made_with": self._made_with,
            "parts": {name: part.to_dict() for name, part in self._parts.items()},
            "report": self.report._to_rows(),
        }

    @classmethod
    def _from_dict(cls, content: Mapping[str, Any]) -> Self:
        parts = {name: Calibrator.from_dict(part) for name, part in content["parts"].items()}
        promise = Promise.of(content["max_error"], content["confidence"])
        report = Report._from_rows(content["report"])
        return cls(*promise, report, content["results"], parts, dict(content["made_with"]))

    def __repr__(self) -> str:
        shown = [
            f"{name + ' ' if name else ''}"
            + ("accepts nothing" if least is None else f"accepts from {least:.1%}")
            for name, least in self.thresholds.items()
        ]
        return f"Calibration(max_error={self.max_error:g}: {'; '.join(shown)})"


def calibrate(
    results: Iterable[Result],
    truths: Iterable[object],
    *,
    max_error: float = DEFAULT.max_error,
    confidence: float = DEFAULT.confidence,
) -> Calibration:
    """Learn from labelled results which answers are safe to act on.

    With probability `confidence` over the draw of these rows, at most `max_error` of the answers
    that it accepts on new rows from the same source are wrong. If the rows cannot support that,
    it accepts nothing, and warns with the cause.
    """
    return calibrate_rows(paired(results, truths, "results"), Promise.of(max_error, confidence))


def calibrate_rows(pairs: Pairs, promise: Promise) -> Calibration:
    check_enough(len(pairs))
    kind, rows = label(pairs)
    _check_raw(each.item for each in rows)
    origin: dict[str, object] = {}
    for number, (result, _) in pairs.items():
        if other := stored.difference(origin, own := origin_of(result)):
            raise ValueError(f"row {number} was made with another {other} than the rows before it")
        origin |= own

    order = np.random.default_rng(0).permutation(list(pairs))
    fits = set(order[: round(_FITTING_SHARE * len(pairs))].tolist())
    fitted = {}
    for name, own_rows in by_part(rows).items():
        options = _shared_options(own_rows)
        if options:
            warn_of_rare_classes(name, own_rows)
        if len(fitting := [each for each in own_rows if each.row in fits]) > 1:
            fitted[name] = Calibrator.fitted(fitting, options), fitting
    held_out = [each for each in rows if each.row not in fits]
    return certify(kind, fitted, held_out, promise, origin)


def certify(
    kind: str,
    fitted: Mapping[str, tuple[Calibrator, Sequence[Labelled]]],
    held_out: Sequence[Labelled],
    promise: Promise,
    origin: Mapping[str, object],
) -> Calibration:
    """`fitted` has each part's calibrator with the rows that it was fitted on."""
    if not fitted:
        raise ValueError("no question or field is in enough of the rows; label more rows")
    rows, shared = by_part(held_out), promise.shared_by(len(fitted))
    parts = {
        name: calibrator.certified(fitting, rows.get(name, []), shared)
        for name, (calibrator, fitting) in fitted.items()
    }
    calibration = Calibration(*promise, Report(), kind, parts, origin)
    for note in calibration.notes:
        warn(note)
    answered = ((each, calibration._answer(each.item)) for each in held_out)
    report = Report._of(
        (each._replace(item=each.item._replace(answer=it)) for each, it in answered), {}
    )
    return dataclasses.replace(calibration, report=report)


def load_calibration(path: stored.PathLike) -> Calibration:
    """Open what `Calibration.save` wrote."""
    with stored.opened(path, "calibration") as content:
        return Calibration._from_dict(content)


def check_enough(count: int) -> None:
    if count < _FEWEST_ROWS:
        raise ValueError(
            f"too few rows to learn from: {count}; label at least {_FEWEST_ROWS}, "
            "and a few hundred for a useful promise"
        )


def origin_of(result: Result) -> dict[str, object]:
    """What made a result, as far as it says. One that was stored long ago does not."""
    if isinstance(result, Decision):
        return named_origins({name: answer._origin for name, answer in result.items()})
    made = result.best.completion if isinstance(result, Ranking) else result
    return dict(getattr(made, "_origin", {}))


def _check_raw(items: Iterable[Item]) -> None:
    if any(item.answer.accepted is not None for item in items):
        raise ValueError("the result is calibrated already; pass it as the model gave it")


def _shared_options(rows: Sequence[Labelled]) -> tuple[str, ...]:
    """Empty if they differ from row to row, as in a multiple-choice test."""
    kind, options = rows[0].item.answer.kind, rows[0].item.options
    are_shared = all(each.item.options == options for each in rows)
    for each in rows:
        if kind != "field" and not is_complete(each.item.answer):
            raise ValueError(f"row {each.row} has only the best choices; rank and keep them all")
        if each.item.answer.kind != kind or not (are_shared or kind in ("choice", "score")):
            raise ValueError(f"the rows do not all answer the same question {each.item.name!r}")
    return options if are_shared else ()

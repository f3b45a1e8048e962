"""A `Calibration`: applying it to results, and its file."""

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, overload

from ..origins import BATCH_PRIOR, COMPLETE, difference, lacks_shared_words, options_in, remedy
from ..results import Answer, Completion, Decision, Extraction, Ranking, Usage
from ..results.decision import named_origins
from ..results.logspace import softmax
from . import reasons, stored
from .calibrator import Calibrator
from .drift import Drift
from .guarantees import Promise
from .items import (
    Calibrated,
    CalibratedRecord,
    Item,
    Result,
    held_back,
    is_cut_short,
    items_of,
    type_of,
    with_verdicts,
)
from .migration import with_rank_fields
from .records import steps
from .report import Report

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
    # What the results' origins had in common.
    _made_with: Mapping[str, object]
    # The least product of its answers' confidences at which a row is accepted, or why none is.
    _row_threshold: float | None = None
    _row_note: str = ""

    @property
    def thresholds(self) -> dict[str, float | None]:
        """The least confidence that is accepted, by question or field. `None`: nothing is."""
        return {name: part.threshold for name, part in self._parts.items()}

    @property
    def notes(self) -> list[str]:
        """Where nothing is accepted, or a label holds rows back: why, and what would help."""
        notes = [
            f"{name}: {note}" if name else note
            for name, part in self._parts.items()
            for note in part.notes
        ]
        if self._row_note:
            notes.append(f"whole rows: nothing is accepted: {self._row_note}")
        return notes

    @property
    def _options(self) -> dict[str, Any]:
        """Those that its results were made with, and that are not the defaults."""
        return options_in(self._made_with)

    @overload
    def apply(self, result: Ranking | Answer) -> Answer: ...
    @overload
    def apply(self, result: Decision) -> Decision: ...
    @overload
    def apply(self, result: Completion) -> CalibratedRecord: ...
    @overload
    def apply(self, result: Extraction) -> Extraction: ...
    def apply(self, result: Result) -> Calibrated:
        """The result with fitted probabilities, and with `accepted`, `reason` and `plausible`.

        Of a JSON completion, the answers by JSON Pointer, for the values that hold no others.
        """
        result = under_prior(result, self._made_with.get("prior"))
        kind, items = type_of(result), items_of(result)
        check_raw(items)
        try:
            self._check(kind, items, origin_of(result))
        except ValueError as error:
            raise ValueError(f"the calibration does not fit this result: {error}") from None
        if isinstance(result, Decision):
            return self._decision(items, result.usage)
        if lacks_shared_words(self._made_with, origin_of(result)):
            items = [held_back(item, reasons.UNFAMILIAR) for item in items]
        items = self._judged(map(self._scaled, items))
        if kind == "answer":
            return items[0].answer
        reason = reasons.CUT_SHORT if is_cut_short(result) else self._row_reason(items)
        if isinstance(result, Extraction):
            return with_verdicts(result, items, reason)
        return CalibratedRecord({item.name: item.answer for item in items}, reason)

    def drift(self) -> Drift:
        """A new watch over a job: `add` each calibrated result to it, and read its `notice`."""
        return Drift(self.report, {name: part.options for name, part in self._parts.items()})

    def _check(self, kind: str, items: Sequence[Item], origin: Mapping[str, object]) -> None:
        if kind != self._type:
            raise ValueError(f"it was made for {_CALLED[self._type]}")
        unknown = [item.name for item in items if item.part not in self._parts]
        # The labelled rows may have had no such field, or never this list empty. But a record
        # that shares no key with them is of another schema, unless the origins can tell.
        keys = {key for item in items for key in steps(item.part)[:1]}
        known = {key for name in self._parts for key in steps(name)[:1]}
        can_tell = COMPLETE in origin and COMPLETE in self._made_with
        if unknown and (kind != "record" or (keys and keys.isdisjoint(known) and not can_tell)):
            names = reprlib.repr(list(self._parts))
            raise ValueError(f"it was made for {names}, and not for {unknown[0]!r}")
        for item in items:
            if item.part in self._parts:
                self._parts[item.part].check(item)
        if other := difference(self._made_with, origin):
            raise ValueError(f"it was made with another {other}{remedy(other, self._made_with)}")

    def _decision(self, items: Iterable[Item], usage: Usage) -> Decision:
        judged = self._judged(map(self._scaled, items))
        reason = self._row_reason(judged)
        return Decision({item.name: item.answer for item in judged}, usage, not reason, reason)

    def _scaled(self, item: Item) -> Item:
        return self._parts[item.part].scaled(item) if item.part in self._parts else item

    def _judged(self, scaled: Iterable[Item]) -> list[Item]:
        return [
            item._replace(
                answer=self._parts[item.part].judged(item)
                if item.part in self._parts
                else dataclasses.replace(item.answer, accepted=False, reason=self._reason(item))
            )
            for item in scaled
        ]

    def _reason(self, scaled: Item) -> str | None:
        if scaled.part in self._parts:
            return self._parts[scaled.part].reason(scaled)
        return scaled.answer.reason or reasons.UNCERTIFIED

    @property
    def _judges_rows(self) -> bool:
        """The answer to a lone question is its whole row."""
        return self._type == "record" or len(self._parts) > 1

    def _row_confidence(self, scaled: Sequence[Item]) -> float:
        absent = self._parts.keys() - {item.part for item in scaled}
        of_absent = math.prod(self._parts[name].if_absent for name in sorted(absent))
        return of_absent * math.prod(item.answer.confidence for item in scaled)

    def _row_reason(self, judged: Sequence[Item]) -> str | None:
        reason = next((item.answer.reason for item in judged if item.answer.reason), None)
        if reason or not self._judges_rows:
            return reason
        if self._row_threshold is None or not (confidence := self._row_confidence(judged)):
            return reasons.UNCERTIFIED
        return reasons.UNSURE if confidence < self._row_threshold else None

    def save(self, path: stored.PathLike) -> None:
        """As JSON, for `load_calibration`. It holds no text of any row."""
        stored.save(path, "calibration", self._to_dict())

    def _to_dict(self) -> dict[str, Any]:
        options = {name: part.options for name, part in self._parts.items()}
        return {
            "max_error": self.max_error,
            "confidence": self.confidence,
            "results": self._type,
            "made_with": self._made_with,
            "parts": {name: part.to_dict() for name, part in self._parts.items()},
            "rows": {"threshold": self._row_threshold, "note": self._row_note},
            "report": self.report._to_stored(options),
        }

    @classmethod
    def _from_dict(cls, content: Mapping[str, Any]) -> Self:
        promise = Promise.of(content["max_error"], content["confidence"])
        least = content["rows"]["threshold"]
        return cls(
            *promise,
            Report._from_stored(content["report"], promise.max_error),
            content["results"],
            {name: Calibrator.from_dict(part) for name, part in content["parts"].items()},
            with_rank_fields(dict(content["made_with"])),
            None if least is None else float(least),
            content["rows"]["note"],
        )

    def __repr__(self) -> str:
        shown = [
            f"{name + ' ' if name else ''}"
            + ("accepts nothing" if least is None else f"accepts from {least:.1%}")
            for name, least in self.thresholds.items()
        ]
        return f"Calibration(max_error={self.max_error:g}: {'; '.join(shown)})"


def load_calibration(path: stored.PathLike) -> Calibration:
    """Open what `Calibration.save` wrote."""
    with stored.opened(path, "calibration") as content:
        return Calibration._from_dict(content)


def origin_of(result: Result) -> dict[str, object]:
    """What made a result, as far as it says. One that was stored long ago does not."""
    if isinstance(result, Decision):
        return named_origins({name: answer._origin for name, answer in result.items()})
    made = result.best.completion if isinstance(result, Ranking) else result
    return dict(getattr(made, "_origin", {}))


def under_prior(result: Result, prior: object) -> Result:
    """A ranking of prior="batch" under these scores, so that it no longer depends on its batch."""
    if not (isinstance(result, Ranking) and isinstance(prior, dict)):
        return result
    origin, shares = origin_of(result), result.probabilities
    own = origin.get(BATCH_PRIOR)
    if not isinstance(own, dict) or own.keys() != prior.keys() or None in shares.values():
        return result
    scores = softmax([each.score + own[each.text] - prior[each.text] for each in result])
    made: Any = origin | {"prior": prior}
    return Answer("choice", dict(zip(shares, scores, strict=True)), result.coverage, _origin=made)


def check_raw(items: Iterable[Item]) -> None:
    if any(item.answer.accepted is not None for item in items):
        raise ValueError("the result is calibrated already; pass it as the model gave it")

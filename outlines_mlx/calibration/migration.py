"""Calibrations and deciders of earlier releases, in today's terms.

A file of version 1 has the verdict on each answer that certified it. That is enough to find the
floor of its thresholds, the lengths of its lists and, for several questions, a promise for rows.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..origins import LAYOUT_FIELDS
from ..results.decision import digest
from . import guarantees, reasons
from .guarantees import Promise, Sample

_NO_ROWS = "the file was saved before keys that a record lacks were counted; calibrate again"


class _Verdict(NamedTuple):
    row: int
    name: str
    kind: str
    value: Any
    truth: Any
    confidence: float
    accepted: bool
    covered: bool


def from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["type"] == "decider":
        return stored | {"calibration": _calibration(stored["calibration"]), "familiarity": None}
    return _calibration(stored)


def with_layout(stored: dict[str, Any]) -> dict[str, Any]:
    """A decider's wording that says nothing of the layout had the input first, and scored all."""
    if "wording" not in stored:
        return stored
    wording = stored["wording"]
    return stored | {"wording": wording | {it: wording.get(it, False) for it in LAYOUT_FIELDS}}


def with_rank_fields(made_with: dict[str, Any]) -> dict[str, Any]:
    """Of a job of version 1 only the flags are known, and it ranked fields only on request."""
    has_schema = made_with.get("--schema", digest(None)) != digest(None)
    if has_schema and made_with["--rank-fields"] != digest(True):
        return made_with | {"rank_fields": False}
    return made_with


def _calibration(stored: dict[str, Any]) -> dict[str, Any]:
    verdicts = [_Verdict(*each) for each in stored["report"]]
    parts = {
        name: _part(part, [each for each in verdicts if each.name == name])
        for name, part in stored["parts"].items()
    }
    rows = {"threshold": None, "note": ""}
    if stored["results"] == "record":
        rows["note"] = _NO_ROWS
    elif len(parts) > 1:
        rows = _rows(verdicts, Promise.of(stored["max_error"], stored["confidence"]))
    answers = [[*each, None if each.accepted else reasons.UNSURE] for each in verdicts]
    return stored | {"parts": parts, "rows": rows, "report": {"answers": answers, "rows": []}}


def _part(part: dict[str, Any], verdicts: list[_Verdict]) -> dict[str, Any]:
    threshold = part["threshold"]
    if accepted := [each.confidence for each in verdicts if each.accepted]:
        threshold = max(threshold, guarantees.just_below(min(accepted)))
    return part | {
        "scaling": {"weights": part["weights"], "biases": part["biases"]},
        "threshold": threshold,
        "cutoffs": {},
        "guards": {},
        "longest": guarantees.usual_length(list(Counter(it.row for it in verdicts).values())),
        "if_absent": 0.0,
        "members": {},
        "notes": [f"nothing is accepted: {part['note']}"] if part["note"] else [],
    }


def _rows(verdicts: list[_Verdict], promise: Promise) -> dict[str, Any]:
    rows: dict[int, list[_Verdict]] = {}
    for each in verdicts:
        rows.setdefault(each.row, []).append(each)
    sample = Sample.of(
        [
            (math.prod(it.confidence for it in row), any(it.value != it.truth for it in row), True)
            for row in rows.values()
        ]
    )
    counted = np.array([all(each.accepted for each in row) for row in rows.values()], bool)
    least = guarantees.threshold(sample.confidences, sample, promise, counted)
    has_note = least is None and counted.any()
    note = guarantees.why_none(sample, promise, len(rows)) if has_note else ""
    return {"threshold": least, "note": note}

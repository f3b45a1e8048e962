"""Every kind of result as a list of items: one answer each, with what hints at its being right."""

import copy
import dataclasses
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..results import Answer, Completion, Decision, ExtractedField, Extraction, Field, Ranking
from ..results.decision import plain
from ..results.json_spans import parent_of
from ..results.ranking import NOT_NULL
from . import reasons


class CalibratedRecord(dict[str, Answer]):
    """The answers by JSON Pointer. If it is `accepted`, none is taken to be wrong or missing."""

    def __init__(self, answers: Mapping[str, Answer], reason: str | None) -> None:
        super().__init__(answers)
        self.accepted, self.reason = reason is None, reason


# What `calibrate` takes, and what `Calibration.apply` gives.
Result = Ranking | Answer | Decision | Completion | Extraction
Calibrated = Answer | Decision | Extraction | dict[str, Answer]
# Arrays [groups, classes], by name. A choice is one group, with a class for each option. Each tag
# is a group of two classes, absent and present. A field is one such group: wrong and right.
Signals = Mapping[str, np.ndarray]

_LEAST_PROBABILITY = 1e-15
# Fields are mostly near 0 or 1, and how near says little. One outlier must not set the scale.
_LEAST_FIELD_PROBABILITY = 1e-6


class Item(NamedTuple):
    """`name` is a question's or a JSON Pointer. Items of one `part` are calibrated together."""

    name: str
    part: str
    answer: Answer
    signals: Signals
    # How many items of its part come before it in the row.
    place: int = 0

    @property
    def options(self) -> tuple[str, ...]:
        """In the order of the signals, which does not depend on that of the question."""
        return () if self.answer.kind == "field" else tuple(map(key_of, ordered(self.answer)))


def key_of(value: object) -> str:
    """What a value is known by, alike before and after it has been stored as JSON."""
    value = plain(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_same(value: object, truth: object) -> bool:
    """As in JSON: 1 is 1.0, but not `true`."""
    return isinstance(value, bool) == isinstance(truth, bool) and plain(value) == plain(truth)


def is_missing(truth: object) -> bool:
    if isinstance(truth, str):
        return not truth.strip()
    return truth is None or str(truth) in ("nan", "<NA>", "NaT")  # pandas' empty cells.


def keys_given(answer: Answer) -> set[str]:
    """Of the answer's value, or of its tags."""
    return set(map(key_of, answer.value if answer.kind == "tags" else [answer.value]))


def is_cut_short(result: object) -> bool:
    """Also if its brackets were closed for it at the limit."""
    return isinstance(result, Completion) and (result.truncated or result.finish_reason == "length")


def ordered(answer: Answer) -> list[Any]:
    return sorted(answer.probabilities, key=key_of)


def type_of(result: object) -> str:
    """Results of one type can be calibrated or evaluated together."""
    if isinstance(result, Ranking | Answer):
        return "answer"
    if isinstance(result, Decision):
        return "decision"
    if isinstance(result, Completion):
        if not (result._is_json or result._is_quote):
            raise ValueError("a Completion must be JSON; for choices, use the Ranking of `rank`")
        return "record"
    if isinstance(result, Extraction):
        return "record"
    if isinstance(result, dict) and all(isinstance(it, Answer) for it in result.values()):
        return "record"
    if isinstance(result, Exception):
        raise ValueError(f"it failed ({result}); leave out the rows that failed")
    hint = "; reload it with outlines_mlx.from_dict" if isinstance(result, Mapping) else ""
    raise TypeError(
        f"a result is a Ranking, an Answer, a Decision, an Extraction or a JSON Completion, "
        f"not {type(result).__name__}{hint}"
    )


def items_of(result: Result | Calibrated) -> list[Item]:
    if isinstance(result, Completion):
        fields = result.fields
        items = [_field_item(pointer, part, fields[pointer]) for pointer, part in _leaves(fields)]
        if is_cut_short(result):
            items = [held_back(item, reasons.CUT_SHORT) for item in items]
        return list(_placed(items))
    if isinstance(result, Extraction):
        leaves = _leaves(result.fields)
        return list(_placed([_extracted_item(at, part, result.fields[at]) for at, part in leaves]))
    if isinstance(result, Ranking):
        if result.best.probability is None:
            raise ValueError("the ranking has no probabilities; rank all the choices, without k")
        shares = {value: share or 0.0 for value, share in result.probabilities.items()}
        result = Answer("choice", shares, result.coverage)
    if isinstance(result, Answer):
        return [item_of("", result)]
    if isinstance(result, Decision):
        return [item_of(name, answer) for name, answer in result.items()]
    return [Item(name, answer._part or name, answer, {}) for name, answer in result.items()]


def held_back(item: Item, reason: str) -> Item:
    """No calibration accepts it."""
    return item._replace(answer=dataclasses.replace(item.answer, reason=reason))


def _placed(items: Sequence[Item]) -> Iterator[Item]:
    counts = Counter[str]()
    for item in items:
        yield item._replace(place=counts[item.part])
        counts[item.part] += 1


def item_of(name: str, answer: Answer) -> Item:
    shares = np.array([answer.probabilities[value] for value in ordered(answer)], float)
    if not np.isfinite(shares).all():
        raise ValueError("its probabilities hold NaN or infinity; leave the row out")
    grid = np.stack([1 - shares, shares], axis=1) if answer.kind == "tags" else shares[None]
    return Item(name, name, answer, {"scores": np.log(np.maximum(grid, _LEAST_PROBABILITY))})


def _leaves(fields: Mapping[str, Field | ExtractedField]) -> Iterator[tuple[str, str]]:
    """Each leaf's pointer, and the same with `*` for each place in a list. `[]` is a leaf."""
    for pointer, field in fields.items():
        if isinstance(field.value, dict) or (isinstance(field.value, list) and field.value):
            continue
        steps = pointer.split("/")
        parts = []
        for depth, step in enumerate(steps):
            parent = fields.get("/".join(steps[:depth])) if depth else None
            # The lists around a leaf of output that was cut short are no fields.
            is_place = isinstance(parent.value, list) if parent else step.isdecimal()
            parts.append("*" if is_place else step)
        yield pointer, "/".join(parts)


def _field_item(pointer: str, part: str, field: Field) -> Item:
    shares = {() if field.value == [] else field.value: field.confidence}
    # The alternatives share what the discount took, so that an enum's values still sum to 1.
    scale = (1 - field.confidence) / max(1 - field._share, _LEAST_PROBABILITY)
    for other in field.alternatives or ():
        if other.text != NOT_NULL and not isinstance(value := json.loads(other.text), list | dict):
            shares.setdefault(value, min(scale * (other.probability or 0.0), 1 - field.confidence))
    signals = {
        "confidence": _log_odds(field._share),
        "discount": math.log(max(field._discount, _LEAST_FIELD_PROBABILITY)),
        "weakest_token": _log_odds(field.min_probability),
        "allowed_mass": _log_odds(field.min_allowed_mass),
        "mean_logprob": _log_odds(math.exp(field.logprob / len(field.tokens))),
        "length": math.log(len(field.tokens)),
        "is_empty": float(field.value in (None, "", [])),
        "in_source": float(bool(field.source_spans)),
    }
    answer = Answer("field", shares, field.min_allowed_mass, _part=part)
    return Item(pointer, part, answer, {name: np.array([[0, it]]) for name, it in signals.items()})


def _extracted_item(pointer: str, part: str, field: ExtractedField) -> Item:
    shares = {() if field.value == [] else field.value: field.confidence}
    for value, share in field.alternatives:
        shares.setdefault(value, min(share, 1 - field.confidence))
    unmasked = field.confidence if field.probability is None else field.probability
    signals = {
        "confidence": _log_odds(field.confidence),
        "unmasked": _log_odds(unmasked),
        "rival": _log_odds(max((share for _, share in field.alternatives), default=0.0)),
        "length": math.log1p(len(key_of(field.value))),
        "is_empty": float(field.value in (None, "", [])),
        "mentions": math.log1p(len(field.source_spans)),
    }
    answer = Answer("field", shares, unmasked, field.accepted, _part=part, reason=field.reason)
    return Item(pointer, part, answer, {name: np.array([[0, it]]) for name, it in signals.items()})


def with_verdicts(result: Extraction, items: Sequence[Item], reason: str | None) -> Extraction:
    """A list may lack an item, which only the promise for whole records rules out."""
    answers, fields = {item.name: item.answer for item in items}, copy.copy(result.fields)
    inside = defaultdict[str, list[Answer]](list)
    for pointer, field in reversed(list(result.fields.items())):  # Members first.
        if answer := answers.get(pointer):
            inside[pointer], why = [answer], answer.reason
            others = tuple(answer.probabilities.items())[1:]
        else:
            why, others = reason, ()
        confidence = math.prod(each.confidence for each in inside[pointer])
        fields[pointer] = dataclasses.replace(  # type: ignore[index]
            field, confidence=confidence, alternatives=others, accepted=not why, reason=why
        )
        if pointer:
            inside[parent_of(pointer)] += inside[pointer]
    return dataclasses.replace(result, fields=fields, accepted=not reason, reason=reason)


def _log_odds(probability: float) -> float:
    kept = min(max(probability, _LEAST_FIELD_PROBABILITY), 1 - _LEAST_FIELD_PROBABILITY)
    return math.log(kept / (1 - kept))


def stacked(items: Sequence[Item]) -> dict[str, np.ndarray]:
    """The signals [rows, groups, classes]. A row that has fewer classes is filled up with NaN."""
    stacks = {}
    for name, first in items[0].signals.items():
        classes = max(item.signals[name].shape[1] for item in items)
        stacks[name] = stack = np.full((len(items), len(first), classes), np.nan)
        for row, item in zip(stack, items, strict=True):
            row[:, : item.signals[name].shape[1]] = item.signals[name]
    return stacks

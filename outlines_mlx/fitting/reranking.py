"""Learning which of a field's candidates is right, from the words that stand around each.

The model has already named the candidates, so this takes no pass. It is a conditional logit that
starts from the model's own confidences, and is kept only if it does better on held-out rows.
"""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..calibration.extra import library
from ..calibration.items import is_same
from ..calibration.records import steps, value_at
from ..constraints.constraint import Violation
from ..documents import Document
from ..policies.extract.shapes import Leaf, RecordType, slots
from ..results import ExtractedField, Extraction
from ..results.fields import Fields
from ..results.json_spans import pointer_to
from ..results.logspace import softmax
from ..results.sources import CharRange
from .labelled_documents import spans_for

# By JSON Pointer, the weight of each cue.
Weights = Mapping[str, Mapping[str, float]]

_CONFIDENCE = "log confidence"
_LEAST_CONFIDENCE = 1e-6
_SPREAD = 1.5  # Of the weights' prior.
_FOLDS = 5
_MOST_MENTIONS = 20
_NEAR = 60  # characters
_WORDS = re.compile(r"[^\W\d_]+|[^\w\s]")


class Option(NamedTuple):
    value: Any
    confidence: float
    spans: list[CharRange]
    cues: dict[str, float]


def fit_weights(record_type: RecordType, rows: Sequence[tuple[Extraction, Any]]) -> Weights:
    """`rows` are results with their right records."""
    weights = {}
    for pointer, leaf in _single_values(record_type).items():
        cases = []
        for result, record in rows:
            options, truth = _options(leaf, result, pointer), value_at(record, pointer)
            right = [index for index, it in enumerate(options) if is_same(it.value, truth)]
            cases += [(options, right[0])] if right and len(options) > 1 else []
        if _helps(cases):
            weights[pointer] = _fit(cases)
    return weights


def reranked(
    result: Extraction, weights: Weights, record_type: RecordType, document: Document
) -> Extraction:
    """A record that its schema would refuse stays as it was."""
    fields = Fields(result.fields)
    record = json.loads(json.dumps(result.fields[""].value))
    for pointer, leaf in _single_values(record_type).items():
        if pointer not in weights or len(options := _options(leaf, result, pointer)) < 2:
            continue
        fields[pointer] = _best(fields[pointer], options, weights[pointer], document)
        *outer, key = steps(pointer)
        holder = value_at(record, pointer_to(outer))
        holder[key] = fields[pointer].value
        if holder[key] is None and not leaf.is_nullable:
            del holder[key]
        change = fields[pointer].confidence / max(options[0].confidence, _LEAST_CONFIDENCE)
        for at in (pointer_to(outer[:depth]) for depth in range(len(outer) + 1)):
            confidence = min(fields[at].confidence * change, fields[pointer].confidence)
            fields[at] = ExtractedField(value_at(record, at), confidence)
    try:
        is_kept = record == result.fields[""].value
        value = result.value if is_kept else record_type.parse(json.dumps(record))
    except Violation:
        return result
    return dataclasses.replace(result, value=value, fields=fields)


def _single_values(record_type: RecordType) -> dict[str, Leaf]:
    found = () if record_type.is_wrapped else slots(record_type.root)
    return {pointer_to(keys): shape for keys, shape in found if isinstance(shape, Leaf)}


def _options(leaf: Leaf, result: Extraction, pointer: str) -> list[Option]:
    """The value that was given comes first."""
    if not (field := result.fields.get(pointer)):  # The object that holds it is null.
        return []
    options: list[Option] = []
    for value, confidence in ((field.value, field.confidence), *field.alternatives):
        spans = [] if options else list(field.source_spans)
        spans = spans or spans_for(leaf, value, result.source)
        cues = {_CONFIDENCE: math.log(max(confidence, _LEAST_CONFIDENCE))}
        if value is None or leaf.labels:
            cues[f"is {json.dumps(value)}"] = 1.0
        if spans:
            cues["log mentions"] = math.log(len(spans))
        for span in spans[:_MOST_MENTIONS]:
            cues |= _cues(result.source, span)
        options.append(Option(value, confidence, spans, cues))
    return options


def _cues(text: str, span: CharRange) -> dict[str, float]:
    """The words of a mention's line, the form of its own ends, and where it stands."""
    start, end = span
    before = _WORDS.findall(text[max(0, start - _NEAR) : start].rpartition("\n")[2].lower())
    after = _WORDS.findall(text[end : end + _NEAR].partition("\n")[0].lower())
    own = re.sub(r"\d", "0", text[start:end].lower()).split() or [""]
    cues = [
        *(f"after {word}" for word in before or ["\n"]),
        f"before {after[0]}" if after else "before \n",
        f"ends in {own[-1][-3:]}",
        f"ends as {re.sub(r'[a-z]', 'a', own[-1][-1:])}",
        f"in quarter {4 * start // len(text)}",
    ]
    return dict.fromkeys(cues + (["is first"] if start < _NEAR and not before else []), 1.0)


def _score(cues: Mapping[str, float], weights: Mapping[str, float]) -> float:
    own = math.fsum(weights.get(cue, 0.0) * amount for cue, amount in cues.items())
    return cues.get(_CONFIDENCE, 0.0) + own


def _shares(options: Sequence[Option], weights: Mapping[str, float]) -> list[float]:
    return list(softmax([_score(each.cues, weights) for each in options]))


def _best(
    field: ExtractedField, options: list[Option], weights: Mapping[str, float], document: Document
) -> ExtractedField:
    """The candidates share what they had together, so doubt of them all remains."""
    total = min(math.fsum(each.confidence for each in options), 1.0)
    ranked = sorted(zip(_shares(options, weights), options, strict=True), key=lambda it: -it[0])
    (share, best), *others = ranked
    if best is not options[0]:
        spans = sorted(best.spans, key=lambda it: -_score(_cues(document.text, it), weights))
        places = document.places(*spans[0]) if spans else ()
        field = ExtractedField(best.value, 0.0, tuple(spans), places)
    alternatives = tuple((each.value, own * total) for own, each in others)
    return dataclasses.replace(field, confidence=share * total, alternatives=alternatives)


def _helps(cases: list[tuple[list[Option], int]]) -> bool:
    gain = 0
    for fold in range(_FOLDS):
        weights = _fit([case for index, case in enumerate(cases) if index % _FOLDS != fold])
        for options, right in cases[fold::_FOLDS]:
            gain += int(np.argmax(_shares(options, weights)) == right) - (right == 0)
    return gain > 0


def _fit(cases: list[tuple[list[Option], int]]) -> dict[str, float]:
    """A cue of one document alone could teach nothing, and would put its words in the file."""
    seen = Counter(cue for options, _ in cases for cue in {c for it in options for c in it.cues})
    if not (names := sorted(cue for cue, count in seen.items() if count > 1)):
        return {}
    width = max(len(options) for options, _ in cases)
    amounts = np.zeros((len(cases), width, len(names)))
    start = np.full((len(cases), width), -np.inf)
    for row, (options, _) in enumerate(cases):
        amounts[row, : len(options)] = [[it.cues.get(name, 0) for name in names] for it in options]
        start[row, : len(options)] = [it.cues[_CONFIDENCE] for it in options]
    is_right = np.arange(width) == np.array([right for _, right in cases])[:, None]
    log_softmax = library("scipy.special").log_softmax

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logprobs = log_softmax(start + amounts @ weights, axis=1)
        slopes = np.tensordot(np.exp(logprobs) - is_right, amounts, 2)
        penalty = weights @ weights / (2 * _SPREAD**2)
        return penalty - logprobs[is_right].sum(), slopes + weights / _SPREAD**2

    minimize = library("scipy.optimize").minimize
    found = minimize(loss_and_gradient, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return {name: round(weight, 3) for name, weight in zip(names, found.tolist(), strict=True)}

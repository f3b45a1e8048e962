"""Fitting an extractor: some rows pick the examples and teach the cues, and the others certify."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..batches import collect
from ..calibration.calibrating import calibrate_rows, check_enough
from ..calibration.extra import library
from ..calibration.guarantees import Promise
from ..calibration.recall import MinRecall
from ..calibration.truths import Pairs, folded, label
from ..errors import ContextLengthError, OutlinesMLXError, warn
from ..questions import Question
from ..results import Extraction
from ..results.json_spans import pointer_to
from ..running import run
from ..runtime import Runtime
from ..tasks import Extract
from .extractor import Extractor, FittedExtract, RerankedExtract
from .labelled_documents import LabelledDocument, as_example, checked, day_order, top_of
from .reranking import fit_weights

Examples = list[tuple[str, Any]]

# Each set of examples reads the rows of the trial once more, so these bound the extra cost.
_MOST_TO_PICK_WITH = 30
_SETS = 2
_MOST_TO_FIT = 300
_EXAMPLES_IN_A_SET = 3
_FEWEST_TO_CERTIFY = 10
_SHOWN_IN_A_REPORT = 200  # characters


def is_schema(given: object) -> bool:
    """Or else it is meant as questions, whose own checks say what is wrong with it."""
    if isinstance(given, Mapping):
        has_questions = any(isinstance(each, Question) for each in given.values())
        return not has_questions and not given.keys().isdisjoint(("type", "properties", "$ref"))
    return not isinstance(given, Question | list | tuple | None)


def fit_extractor(
    model: Runtime,
    output_type: Any,
    options: Mapping[str, Any],
    pairs: Pairs,
    to_certify: Pairs | None,
    promise: Promise,
    min_recall: MinRecall | None = None,
) -> Extractor:
    library("scipy.optimize")  # Now, and not after the documents have been read.
    plain = Extract(model, output_type, **options)
    rows = checked(plain, pairs)
    random.Random(0).shuffle(rows)
    if to_certify is None:
        count = max(0, min(len(rows) // 2, _MOST_TO_FIT, len(rows) - _FEWEST_TO_CERTIFY))
        fitting, certifying = rows[:count], rows[count:]
    else:
        fitting, certifying = rows, checked(plain, to_certify, " to certify")
    seen = {folded(row.document.text) for row in fitting if not row.document.scans}
    seen |= {folded(text) for text, _ in plain.examples}
    certifying = [row for row in certifying if folded(row.document.text) not in seen]
    certifying.sort(key=lambda row: row.row)
    check_enough(len(certifying))

    keys = _labelled_keys(plain, [*fitting, *certifying])
    learnt = {**options, "examples": plain.examples}
    if plain.day_first is None:
        learnt["day_first"] = day_order(top_of(plain.record_type), fitting)
    schema = _labelled_part(plain.record_type.schema, keys)

    def read(examples: Examples, own: list[LabelledDocument]) -> Pairs:
        given: dict[str, Any] = learnt | {"examples": examples}
        return dict(_results(Extract(model, schema, **given), own, keys))

    learnt["examples"], tried = _best_examples(plain, fitting[:_MOST_TO_PICK_WITH], read)
    results = {**tried, **read(learnt["examples"], fitting[_MOST_TO_PICK_WITH:])}
    records = {row.row: row.record for row in fitting if not row.document.scans}
    cases = [(result, records[row]) for row, (result, _) in results.items() if row in records]
    weights = fit_weights(plain.record_type, cases)

    judged = dict(
        _results(RerankedExtract(model, output_type, weights, **learnt), certifying, keys)
    )
    if failed := len(certifying) - len(judged):
        warn(f"{failed:,} of the documents to certify on gave no record, and are left out")
    task = FittedExtract(model, output_type, weights, **learnt)
    task.calibration = calibrate_rows(judged.items(), promise, None, min_recall)
    texts = {row: document.name or document.text for row, document, _ in certifying}
    return Extractor(task, {row: text[:_SHOWN_IN_A_REPORT] for row, text in texts.items()})


def _labelled_keys(task: Extract, rows: list[LabelledDocument]) -> list[str] | None:
    """The keys that any record has, or None if those are all that the schema has."""
    if task.record_type.is_wrapped:
        return None
    members = task.record_type.root.members
    keys = [key for key in members if any(key in (row.record or ()) for row in rows)]
    if not keys:
        raise ValueError("every right record is empty")
    if lacking := [key for key in members if key not in keys]:
        warn(
            f"no right record has {', '.join(map(repr, lacking))}, so neither that nor any whole "
            "record is accepted; label every field, with null where a document has no value"
        )
    return keys if lacking else None


def _results(
    task: Extract, rows: list[LabelledDocument], keys: list[str] | None
) -> Iterator[tuple[int, tuple[Extraction, Any]]]:
    """Without the documents that give no valid record: nothing of those is ever accepted."""
    outcomes = collect(run(task, [row.document for row in rows]), len(rows), return_errors=True)
    for (number, _, record), outcome in zip(rows, outcomes, strict=True):
        if isinstance(outcome, Extraction):
            truth = {pointer_to([key]): record.get(key) for key in keys} if keys else record
            yield number, (outcome, truth)
        elif not (isinstance(outcome, OutlinesMLXError) and isinstance(outcome, ValueError)):
            raise outcome


def _labelled_part(schema: dict[str, Any], keys: list[str] | None) -> dict[str, Any]:
    """Each field is asked for by itself, so those without labels need not be."""
    if not (keys and "properties" in schema):
        return schema
    properties = {key: it for key, it in schema["properties"].items() if key in keys}
    required = [key for key in schema.get("required", ()) if key in keys]
    return schema | {"properties": properties, "required": required}


def _best_examples(
    plain: Extract,
    rows: list[LabelledDocument],
    read: Callable[[Examples, list[LabelledDocument]], Pairs],
) -> tuple[Examples, Pairs]:
    """The user's own, and after them any set with which fewer values are wrong; and its results."""
    distinct = {folded(row.document.text) or row.row: row for row in rows}.values()
    offered = ((row.row, as_example(top_of(plain.record_type), row)) for row in distinct)
    usable = [(number, example) for number, example in offered if example]
    pool = dict(usable[: min(_SETS * _EXAMPLES_IN_A_SET, len(distinct) // 3)])
    trial, examples = [row for row in distinct if row.row not in pool], list(pool.values())

    def wrong(results: Pairs) -> float:
        """The share of each record's values that are wrong or missing, summed."""
        return len(trial) - sum(
            sum(each.is_right for each in row.written) / max(len(row.written) + len(row.omitted), 1)
            for row in label(results.items())
        )

    best, results = plain.examples, read(plain.examples, trial)
    for first in range(0, len(examples), _EXAMPLES_IN_A_SET):
        candidate = plain.examples + examples[first : first + _EXAMPLES_IN_A_SET]
        with contextlib.suppress(ContextLengthError):  # They leave no room for a document.
            if wrong(results) and wrong(own := read(candidate, trial)) < wrong(results):
                best, results = candidate, own
    return best, results

"""A report as JSON data."""

from collections.abc import Mapping
from typing import Any

from ..results.decision import plain
from ..results.forms import as_dict
from .intervals import Estimate
from .items import key_of
from .report import Report

_FIGURES = (
    *("count", "accuracy", "calibration_error", "auroc", "answerable"),
    *("accepted", "accepted_error", "covered", "reasons"),
)
_BY_LABEL = ("precision", "recall", "caught", "f1")


@as_dict.register
def _view(report: Report) -> dict[str, Any]:
    """All that the page shows; with several questions or fields, in `parts`."""
    data: dict[str, Any] = {"count": report.count, "left_out": dict(report.left_out)}
    if report.teacher:
        data["labels"] = report._provenance
    if not report.count:
        return data
    data |= _figures(report) | {"rows": _figures(report.rows)}
    if len(report.names) == 1:
        return data | _details(report)
    parts = {name: _figures(report[name]) | _details(report[name]) for name in report.names}
    return data | {"parts": parts}


def _figures(report: Report) -> dict[str, Any]:
    names = _FIGURES + _BY_LABEL if len(report._questions) < 2 else _FIGURES
    return {name: as_data(getattr(report, name)) for name in names}


def _details(report: Report) -> dict[str, Any]:
    shares, errors = report._curve
    return {
        "reliability": [as_data(each._asdict()) for each in report._bins],
        "risk_curve": {"answered": shares.tolist(), "wrong": errors.tolist()},
        "confusion": [
            {"truth": plain(truth), "answer": plain(answer), "count": count}
            for (truth, answer), count in report.confusion.most_common()
        ],
        "mistakes": [
            {
                "row": each.row,
                "confidence": each.confidence,
                "answer": plain(each.value),
                "truth": plain(each.truth),
                "text": report._texts.get(each.row),
            }
            for each in report.mistakes
        ],
    }


def as_data(figure: Any) -> Any:
    if isinstance(figure, Mapping):
        return {key_of(key): as_data(each) for key, each in figure.items()}
    return {"value": float(figure), **vars(figure)} if isinstance(figure, Estimate) else figure

"""A report as HTML with SVG charts."""

import math
from collections.abc import Iterator

from .. import pages
from ..results.forms import as_html
from .items import key_of
from .report import Report

_MOST_POINTS = 300


@as_html.register
def _view(report: Report, standalone: bool) -> str:
    helpers = {"risk_curve": _risk_curve, "shaded_row": _shaded_row, "shown": _shown}
    return pages.render("report.html", standalone, whole=report, **helpers)


def _risk_curve(report: Report) -> tuple[float, list[tuple[float, float]]]:
    """The error at the top of the chart, and the curve's points from 0 to 1."""
    shares, errors = report._curve
    # The first few answers can swing to 100%, which would flatten the rest.
    top = min(math.ceil(max(errors[shares >= 0.05]) * 10 + 0.1) / 10, 1.0)
    points = [(x, min(y / top, 1)) for x, y in zip(shares, errors, strict=True)]
    points = points[:: -1 - len(points) // _MOST_POINTS]
    return top, [*points, (0, points[-1][1])]


def _shaded_row(report: Report, truth: object) -> Iterator[tuple[int, str]]:
    counts = {answer: report.confusion[truth, answer] for answer in report.f1}
    total = sum(counts.values()) or 1
    for answer, count in counts.items():
        hue = 214 if answer == truth else 28
        yield count, f"hsl({hue} 85% {100 - 32 * (count / total) ** 0.5:.0f}%)"


def _shown(value: object, width: int = 80) -> str:
    return pages.clip(key_of(value), width)

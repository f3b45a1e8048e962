"""A report as HTML with SVG charts, without scripts. The templates escape all that they show."""

import math
from collections.abc import Iterator

import jinja2

from ..results import html
from .items import key_of
from .report import Report

_MOST_POINTS = 300


def view(report: Report) -> str:
    return html.view(_TEMPLATES.get_template("report.html").render(whole=report))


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
    text = key_of(value)
    return text if len(text) <= width else text[: width - 1] + "…"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(risk_curve=_risk_curve, shaded_row=_shaded_row)
_TEMPLATES.filters.update(
    shown=_shown, number="{:,}".format, percent=lambda share, digits=1: f"{share:.{digits}%}"
)

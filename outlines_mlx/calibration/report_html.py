"""A report as HTML with SVG charts, without scripts. Users' text only enters through `_shown`."""

from __future__ import annotations

import math
from html import escape
from typing import TYPE_CHECKING

from ..results import html
from .items import key_of

if TYPE_CHECKING:
    from .report import Estimate, Report

_BLUE, _ORANGE = "#3b7dd8", "#d9730d"
# A chart's plotting area, in pixels.
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 28, 300, 220
_MOST_IN_MATRIX = 30
_MOST_LISTED = 15
_STYLE = """<style>
.omx h2{font-size:17px;margin:14px 0 6px}
.omx h3{font-size:14px;margin:18px 0 0}
.omx .figure b{display:block;font-size:22px}
.omx svg{font:12px system-ui,sans-serif;margin-top:14px}
.omx .matrix td,.omx .matrix th{padding:2px 6px;text-align:center;min-width:1.4em}
.omx .matrix td:first-child{text-align:left}
</style>"""


def view(report: Report) -> str:
    sections = "".join(_section(name, report[name]) for name in report.names)
    return _STYLE + html.view(sections or "No answers.")


def _section(name: str, report: Report) -> str:
    figures = "".join(
        f'<div class="figure">{title}<b>{it:.1%}</b><span class="note">{_range(it)}</span></div>'
        for title, it in report._headlines().items()
    )
    answerable = html.table(
        ["error rate", "answered", "95% interval"],
        [[f"{rate:.0%}", f"{it:.1%}", _range(it)] for rate, it in report.answerable.items()],
    )
    return (
        f"<h2>{_shown(name) + ': ' if name else ''}{report.count:,} answers</h2>"
        f'<div class="side">{figures}</div>'
        f'<div class="side">{_reliability(report)}{_risk(report)}{answerable}</div>'
        f'<div class="side">{_labels(report)}{_confusion(report)}</div>{_mistakes(report)}'
    )


def _reliability(report: Report) -> str:
    marks = [_line([(0, 0), (1, 1)], "#999", 'stroke-dasharray="4"')]
    for size, confidence, accuracy in report._bins():
        marks.append(_line([(confidence, accuracy.low), (confidence, accuracy.high)], _BLUE))
        tip = f"{size:,} answers, {confidence:.0%} sure, {accuracy:.0%} right"
        marks.append(_dot(confidence, accuracy, 2.5 + 7 * (size / report.count) ** 0.5, _BLUE, tip))
    return _chart("Reliability", "confidence", "right", 1, "".join(marks))


def _risk(report: Report) -> str:
    shares, errors = report._curve()
    # The first few answers can swing to 100%, which would flatten the rest.
    top = max(1, math.ceil(max(errors[shares >= 0.05]) * 10 + 0.1)) / 10
    top, step = min(top, 1.0), 1 + len(shares) // _WIDTH
    points = [(x, min(y / top, 1)) for x, y in zip(shares, errors, strict=True)][::-step]
    marks = _line([*points, (0, points[-1][1])], _BLUE, 'stroke-width="2"')
    if (share := report.accepted) and (error := report.accepted_error) is not None:
        tip = f"accepted: {share:.1%}, of which {error:.1%} are wrong"
        x, y = _at(share, min(error / top, 1))
        marks += _dot(share, min(error / top, 1), 5, _ORANGE, tip)
        marks += _text(max(x - 8, _LEFT + 56), y - 8, "accepted", "end", f'fill="{_ORANGE}"')
    return _chart("Error against share answered", "answered, surest first", "wrong", top, marks)


def _chart(title: str, across: str, up: str, top: float, marks: str) -> str:
    """Marks are placed from 0 to 1 on both axes. `top` is what 1 stands for going up."""
    grid = ""
    for tick in (step / 5 for step in range(6)):
        x, y = _at(tick, tick)
        grid += _line([(0, tick), (1, tick)], "#e4e4e4") + _line([(tick, 0), (tick, 1)], "#e4e4e4")
        grid += _text(x, _TOP + _HEIGHT + 16, f"{tick:.0%}")
        grid += _text(_LEFT - 6, y + 4, f"{tick * top:.0%}", "end")
    return (
        f'<svg width="{_LEFT + _WIDTH + 20}" height="{_TOP + _HEIGHT + 40}" role="img" '
        f'aria-label="{title}">{grid}{marks}'
        + _text(_LEFT, 14, title, "start", 'font-weight="bold" font-size="14"')
        + _text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 34, across)
        + _text(-_TOP - _HEIGHT / 2, 11, up, "middle", 'transform="rotate(-90)"')
        + "</svg>"
    )


def _at(x: float, y: float) -> tuple[float, float]:
    return round(_LEFT + x * _WIDTH, 1), round(_TOP + (1 - y) * _HEIGHT, 1)


def _line(points: list[tuple[float, float]], colour: str, style: str = "") -> str:
    path = " ".join("{},{}".format(*_at(*point)) for point in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>'


def _dot(x: float, y: float, radius: float, colour: str, tip: str) -> str:
    place = 'cx="{}" cy="{}"'.format(*_at(x, y))
    return f'<circle {place} r="{radius:.1f}" fill="{colour}"><title>{tip}</title></circle>'


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {style}>{text}</text>'


def _labels(report: Report) -> str:
    rows = [[_shown(it), html.bar(f1), f"{f1:.1%}", _range(f1)] for it, f1 in report.f1.items()]
    return _titled("F1 by label", html.table(["label", "F1", "", "95% interval"], rows), rows)


def _confusion(report: Report) -> str:
    counts, labels = report.confusion, list(report.f1)
    if len(labels) > _MOST_IN_MATRIX:
        pairs = [(pair, n) for pair, n in counts.most_common() if pair[0] != pair[1]]
        rows = [[*map(_shown, pair), f"{n:,}"] for pair, n in pairs[: len(labels)]]
        return _titled("Most confused", html.table(["truth", "answer", "rows"], rows), rows)
    lines = ["<th></th>" + "".join(f"<th>{place}</th>" for place in range(1, len(labels) + 1))]
    for place, truth in enumerate(labels, 1):
        total, cells = sum(counts[truth, each] for each in labels) or 1, ""
        for answer in labels:
            count, hue = counts[truth, answer], 214 if answer == truth else 28
            shade = f"hsl({hue} 85% {100 - 32 * (count / total) ** 0.5:.0f}%)"
            cells += f'<td style="background:{shade}">{count or ""}</td>'
        lines.append(f"<td><b>{place}</b> {_shown(truth)}</td>{cells}")
    table = '<table class="matrix">' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
    return _titled("Confusion: truths down, answers across", table, counts)


def _mistakes(report: Report) -> str:
    texts = report._texts
    rows = [
        [str(it.row), f"{it.confidence:.1%}", _shown(it.value), _shown(it.truth)]
        + ([_shown(texts.get(it.row, ""), 300)] if texts else [])
        for it in report.mistakes[:_MOST_LISTED]
    ]
    header = ["row", "confidence", "answer", "truth"] + ["text"] * bool(texts)
    return _titled("The most confident mistakes", html.table(header, rows), rows)


def _titled(title: str, table: str, content: object) -> str:
    return f"<div><h3>{title}</h3>{table}</div>" if content else ""


def _range(estimate: Estimate) -> str:
    return f"{estimate.low:.1%} to {estimate.high:.1%}"


def _shown(value: object, width: int = 80) -> str:
    text = key_of(value).encode(errors="replace").decode()
    return escape(text if len(text) <= width else text[: width - 1] + "…")

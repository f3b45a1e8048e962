"""A report for a terminal. Users' text only enters through `_shown`, which escapes it."""

from collections.abc import Iterator, Sequence

from ..results.forms import as_text
from .intervals import Estimate
from .items import key_of
from .report import Report

_BAR_WIDTH = 20
_MOST_IN_MATRIX = 12
_MOST_LISTED = 8


@as_text.register
def _view(report: Report) -> str:
    sections = [section for name in report.names for section in _sections(name, report[name])]
    if report.rows is not report:
        sections.append(_headlines(f"{report.rows.count:,} whole rows", report.rows))
    sections += [f"left out: {n:,} {_shown(what, 100)}" for what, n in report.left_out.items()]
    if report.teacher:
        sections.insert(0, _shown(report._provenance, 400))
    return "\n\n".join(sections) or repr(report)


def _headlines(title: str, report: Report) -> str:
    rows = [[name, *_figure(each)] for name, each in report._headlines().items()]
    rows += [[f"reason: {it}", f"{n / report.count:.1%}", ""] for it, n in report.reasons.items()]
    return _table([title, "", "95% interval"], rows)


def _sections(name: str, report: Report) -> Iterator[str]:
    yield _headlines(f"{_shown(name) + ': ' if name else ''}{report.count:,} answers", report)
    yield _table(
        ["confidence", "answers", "right", ""],
        [
            [f"{it.confidence:.0%}", f"{it.size:,}", f"{it.accuracy:.0%}", _bar(it.accuracy)]
            for it in report._bins
        ],
    )
    yield _table(
        ["error rate", "answered", "95% interval", ""],
        [[f"{rate:.0%}", *_figure(it), _bar(it)] for rate, it in report.answerable.items()],
    )
    if report.f1:
        yield _labels(report)
    if report.confusion and len(report.f1) <= _MOST_IN_MATRIX:
        yield _matrix(report)
    elif confused := report._confused[:_MOST_LISTED]:
        rows = [[f"{n:,}", _shown(truth), _shown(answer)] for truth, answer, n in confused]
        yield _table(["confused", "truth", "answer"], rows, texts=2)
    if mistakes := report.mistakes[:_MOST_LISTED]:
        rows = [
            [f"row {it.row}", f"{it.confidence:.1%}", _shown(it.value), _shown(it.truth), text]
            for it in mistakes
            for text in [_shown(report._texts.get(it.row, ""), 50)]
        ]
        header = ["mistakes", "confidence", "answer", "truth", "text" if report._texts else ""]
        yield _table(header, rows, texts=3)


def _labels(report: Report) -> str:
    figures = report._label_figures()
    rows = [
        [
            _shown(label),
            *(_brief(each[label]) if label in each else "" for each in figures.values()),
        ]
        for label in report.f1
    ]
    return _table(["label", *figures], rows)


def _matrix(report: Report) -> str:
    labels = list(report.f1)
    rows = [
        [f"{place:2} {_shown(truth)}", *(f"{report.confusion[truth, it] or '.'}" for it in labels)]
        for place, truth in enumerate(labels, 1)
    ]
    return _table(["truth, taken for", *map(str, range(1, len(labels) + 1))], rows)


def _brief(estimate: Estimate) -> str:
    return f"{estimate:.1%} ({estimate.low * 100:.0f}-{estimate.high * 100:.0f})"


def _figure(estimate: Estimate) -> list[str]:
    return [f"{estimate:.1%}", f"{estimate.low:.1%} to {estimate.high:.1%}"]


def _bar(share: float) -> str:
    return ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")


def _shown(value: object, width: int = 32) -> str:
    text = key_of(value)
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: width + 1])
    return text if len(text) <= width else text[: width - 3] + "..."


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], texts: int = 0) -> str:
    """Figures are set to the right; the first column, and the last `texts`, to the left."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if 0 < place < len(header) - texts else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rows)
    )

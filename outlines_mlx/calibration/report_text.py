"""A report for a terminal. Users' text only enters through `_shown`, which escapes it."""

from collections.abc import Iterator, Sequence

from .items import key_of
from .report import Estimate, Report

_BAR_WIDTH = 20
_MOST_IN_MATRIX = 12
_MOST_LISTED = 8


def view(report: Report) -> str:
    sections = (section for name in report.names for section in _sections(name, report[name]))
    return "\n\n".join(sections) or repr(report)


def _sections(name: str, report: Report) -> Iterator[str]:
    yield _table(
        [f"{_shown(name) + ': ' if name else ''}{report.count:,} answers", "", "95% interval"],
        [[title, *_figure(each)] for title, each in report._headlines().items()],
    )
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
    if len(report.f1) > _MOST_IN_MATRIX and (confused := report._confused[:_MOST_LISTED]):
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
    """Each label's F1 and, if they are few, what its rows were taken for."""
    confusion, labels = report.confusion, list(report.f1)
    answers = labels if confusion and len(labels) <= _MOST_IN_MATRIX else []
    places = range(1, len(answers) + 1)
    rows = [
        [f"{place:2} {_shown(truth)}" if answers else _shown(truth), *_figure(report.f1[truth])]
        + [f"{confusion[truth, answer] or '.'}" for answer in answers]
        for place, truth in enumerate(labels, 1)
    ]
    columns = ["taken for 1" if place == 1 else str(place) for place in places]
    return _table(["label", "F1", "95% interval", *columns], rows)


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

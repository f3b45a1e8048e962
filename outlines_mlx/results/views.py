"""What pages and terminals show of a result."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .. import pages
from . import review  # noqa: F401  It registers its page.
from .completion import Completion
from .decision import Answer, Decision, plain, verdict
from .fields import Field
from .forms import as_html
from .ranking import LOW_COVERAGE, Ranking, coverage_warning
from .tokens import Token

_MOST_BARS = 12


@as_html.register
def completion_html(
    completion: Completion, standalone: bool, calibrated: Mapping[str, Answer] = {}
) -> str:
    fields = {
        pointer: field
        for pointer, field in completion.fields.items()
        if (pointer in calibrated if calibrated else pointer or completion._is_quote)
    }
    source = completion._source
    return pages.render(
        "completion.html",
        standalone,
        completion=completion,
        fields=fields,
        calibrated=calibrated,
        source=list(_marked(source, fields.values())) if source else [],
        belongs_in_source=_belongs_in_source,
        quoted=_quoted,
        tooltip=_tooltip,
    )


@as_html.register
def _ranking_html(ranking: Ranking, standalone: bool) -> str:
    warning = coverage_warning(ranking)
    return pages.render("ranking.html", standalone, ranking=ranking, warning=warning, exp=math.exp)


@as_html.register
def _decision_html(result: Decision | Answer, standalone: bool) -> str:
    return pages.render(
        "decision.html",
        standalone,
        answers=result if isinstance(result, Decision) else {"": result},
        bars=bars,
        remarks=remarks,
        low_coverage=LOW_COVERAGE,
    )


def bars(answer: Answer) -> list[tuple[str, float, bool]]:
    """Each option's text, its probability, and whether it is chosen. Of many, the likeliest."""
    chosen = answer.value if answer.kind == "tags" else [answer.value]
    shares = list(answer.probabilities.items())
    if len(shares) > _MOST_BARS:
        shares = sorted(shares, key=lambda pair: -pair[1])[: max(_MOST_BARS, len(chosen))]
    words = {True: "yes", False: "no"} if answer.kind == "predicate" else {}
    return [(str(words.get(it, plain(it))), share, it in chosen) for it, share in shares]


def remarks(answer: Answer) -> Iterator[str]:
    """What is said beside the bars."""
    if answer.accepted is not None:
        yield verdict(answer)
    if answer.expected is not None:
        yield f"expected level {answer.expected:.2f}"
    if hidden := len(answer.probabilities) - len(bars(answer)):
        yield f"{hidden:,} less likely options"
    low = "low " if answer.coverage < LOW_COVERAGE else ""
    yield f"{low}coverage {answer.coverage:.2g}"


def _belongs_in_source(field: Field) -> bool:
    return type(field.value) in (str, int, float) and field.value != "" and not field.alternatives


def _marked(source: str, fields: Iterable[Field]) -> Iterator[tuple[str, bool, list[int]]]:
    """Each piece of the source, whether it is in a span, and the fields whose spans it ends.

    Spans may overlap, so the source is cut wherever one starts or ends.
    """
    changes: Counter[int] = Counter({0: 0, len(source): 0})
    ending: defaultdict[int, list[int]] = defaultdict(list)
    for number, field in enumerate(fields, 1):
        for start, end in field.source_spans:
            changes.update({start: 1, end: -1})
            ending[end].append(number)
    depth = 0
    for start, end in itertools.pairwise(sorted(changes)):
        depth += changes[start]
        yield source[start:end], depth > 0, ending[end]


def _tooltip(token: Token) -> str:
    lines = [
        f"{_quoted(token.text)}  {'forced' if token.forced else f'{token.probability:.1%}'}",
        f"log-prob {token.logprob:.3f}, rank {token.rank:,}, allowed mass {token.allowed_mass:.3g}",
    ]
    if not token.forced:
        lines += [
            f"{math.exp(each.constrained_logprob):7.1%}  {_quoted(each.text)}"
            for each in token.alternatives
        ]
    return "\n".join(lines)


def _quoted(value: object) -> str:
    return pages.clip(json.dumps(value, ensure_ascii=False))

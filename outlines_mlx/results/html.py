"""Results as HTML, without scripts. Text from users and models only enters through `escape`."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING

from .coverage import LOW_COVERAGE, coverage_warning

if TYPE_CHECKING:
    from .completion import Completion
    from .decision import Answer
    from .fields import Field
    from .ranking import Ranking
    from .tokens import Token

_STYLE = """<style>
.omx{font:14px/1.5 system-ui,sans-serif;color:#1c1e21;background:#fff;padding:12px}
.omx .text{font:15px/2 ui-monospace,Menlo,monospace;white-space:pre-wrap;overflow-wrap:anywhere}
.omx .token{position:relative;padding:3px 0;border-radius:3px;box-shadow:inset -1px 0 #fff}
.omx .forced{color:#666;background:#f1f1f1;border-bottom:1px dotted #888}
.omx .mark{font-size:11px;color:#555;padding:0 3px}
.omx .tip{display:none;position:absolute;left:0;top:1.7em;z-index:9;padding:6px 10px;
white-space:pre;font-size:12px;line-height:1.5;color:#fff;background:#24292f;border-radius:5px}
.omx .token:hover>.tip,.omx .token:focus>.tip{display:block}
.omx .note{color:#555;font-size:12px;margin:8px 0}
.omx .warning{color:#7a3300;background:#fff1e0;padding:6px 10px;border-radius:3px}
.omx .side{display:flex;flex-wrap:wrap;gap:8px 32px;align-items:flex-start}
.omx .source{flex:1 1 20em;max-height:32em;overflow:auto;margin-top:10px;padding:8px 12px;
white-space:pre-wrap;overflow-wrap:anywhere;background:#f6f7f9;border-radius:3px}
.omx mark{background:#ffe58f;border-radius:3px}
.omx sup{color:#8a6d00;font-size:10px;line-height:0;padding-left:2px}
.omx td mark{padding:0 5px}
.omx td span.warning{padding:1px 6px;white-space:nowrap}
.omx table{border-collapse:collapse;margin-top:10px}
.omx td,.omx th{padding:2px 14px 2px 0;text-align:left;max-width:34em;overflow-wrap:anywhere}
.omx td{white-space:pre-wrap;font-variant-numeric:tabular-nums}
.omx .track{width:160px;background:#eee;border-radius:3px}
.omx .bar{height:12px;background:#3b7dd8;border-radius:3px}
</style>"""


def page(body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f"<title>outlines_mlx</title></head><body>{body}</body></html>\n"
    )


def completion_view(completion: Completion, calibrated: Mapping[str, Answer] = {}) -> str:
    tokens = [_token(token, escape(token.text) or _mark("·")) for token in completion.tokens]
    if completion.end:
        tokens.append(_token(completion.end, _mark("end")))
    parts = []
    if completion.reasoning:
        parts.append(
            "<details><summary>reasoning</summary>"
            f'<div class="text">{escape(completion.reasoning)}</div></details>'
        )
    legend = " ".join(
        f'<span style="background:{_colour(share)}">&nbsp;{share:.0%}&nbsp;</span>'
        for share in (0.05, 0.25, 0.5, 0.75, 1.0)
    )
    parts.append(
        f'<div class="text">{"".join(tokens)}</div>'
        f'<div class="note">{legend} <span class="forced">&nbsp;forced&nbsp;</span> · '
        f"log-prob {completion.logprob:.2f} · {len(completion.tokens)} tokens · "
        f"finish reason: {escape(completion.finish_reason)}</div>"
    )
    fields = {
        pointer: field
        for pointer, field in completion.fields.items()
        if (pointer in calibrated if calibrated else pointer or completion._is_quote)
    }
    rows = []
    for number, (pointer, field) in enumerate(fields.items(), 1):
        share = calibrated.get(pointer, field).confidence
        mark = " not accepted" * (pointer in calibrated and not calibrated[pointer].accepted)
        rows.append([escape(pointer), _quoted(field.value), bar(share), f"{share:.1%}{mark}"])
        rows[-1].append(_whereabouts(number, field) if completion._source else "")
    if rows:
        record = table(["field", "value", "confidence", "", ""], rows)
        source = _marked_source(completion._source, fields.values()) if completion._source else ""
        parts.append(f'<div class="side"><div>{record}</div>{source}</div>')
    return view("".join(parts))


def _whereabouts(number: int, field: Field) -> str:
    if field.source_spans:
        return f"<mark>{number}</mark>"
    is_expected = (
        type(field.value) in (str, int, float) and field.value != "" and not field.alternatives
    )
    return '<span class="warning">not in the source</span>' * is_expected


def _marked_source(source: str, fields: Iterable[Field]) -> str:
    """Spans may overlap, so the source is cut wherever one starts or ends."""
    changes: Counter[int] = Counter({0: 0, len(source): 0})
    ending: defaultdict[int, list[str]] = defaultdict(list)
    for number, field in enumerate(fields, 1):
        for start, end in field.source_spans:
            changes.update({start: 1, end: -1})
            ending[end].append(str(number))
    pieces, depth = [], 0
    for start, end in itertools.pairwise(sorted(changes)):
        depth, text = depth + changes[start], escape(source[start:end])
        pieces.append(f"<mark>{text}</mark>" if depth else text)
        pieces.append(f"<sup>{','.join(ending[end])}</sup>" * bool(ending[end]))
    return f'<div class="source">{"".join(pieces)}</div>'


def ranking_view(ranking: Ranking) -> str:
    rows = []
    for each in ranking:
        if each.probability is None:
            length, share = math.exp(each.score - ranking.best.score), ""
        else:
            length, share = each.probability, f"{each.probability:.1%}"
        rows.append([escape(each.text), bar(length), share, f"{each.logprob:.3f}"])
    measure = "relative to the best" if ranking.best.probability is None else "probability"
    proof = "" if ranking.exact else " · the order is not proven"
    warning = coverage_warning(ranking)
    return view(
        f'<div class="warning">{warning}</div>' * bool(warning)
        + table(["candidate", measure, "", "log-prob"], rows)
        + f'<div class="note">coverage {ranking.coverage:.3g}{proof}</div>'
    )


def decision_view(answers: Mapping[str, Answer]) -> str:
    rows = []
    for name, answer in answers.items():
        for text, share, is_chosen in answer._bars():
            option = f"<b>{escape(text)}</b>" if is_chosen else escape(text)
            rows.append([escape(name), option, bar(share), f"{share:.1%}"])
            name = ""
        style = "warning" if answer.coverage < LOW_COVERAGE else "note"
        remarks = escape(" · ".join(answer._remarks()))
        rows.append(["", "", f'<div class="{style}">{remarks}</div>', ""])
    return view(table(["question", "option", "probability", ""], rows))


def view(content: str) -> str:
    content = content.encode(errors="replace").decode()  # JSON can spell a lone surrogate.
    return f'{_STYLE}<div class="omx">{content}</div>'


def _token(token: Token, shown: str) -> str:
    if token.logprob is None or token.probability is None:
        return f'<span class="token">{shown}</span>'
    lines = [
        f"{_quoted(token.text)}  {'forced' if token.forced else f'{token.probability:.1%}'}",
        f"log-prob {token.logprob:.3f}, rank {token.rank:,}, allowed mass {token.allowed_mass:.3g}",
    ]
    if not token.forced:
        lines += [
            f"{math.exp(each.constrained_logprob):7.1%}  {_quoted(each.text)}"
            for each in token.alternatives
        ]
    look = f'class="token" style="background:{_colour(token.probability)}"'
    tip = "\n".join(lines)
    return (
        f"""<span tabindex="0" {'class="token forced"' if token.forced else look}>"""
        f'{shown}<span class="tip">{tip}</span></span>'
    )


def _colour(probability: float) -> str:
    """From orange through white to blue, which people with red-green blindness can tell apart."""
    hue = 22 if probability < 0.5 else 210
    return f"hsl({hue} 90% {94 - 44 * abs(probability - 0.5):.0f}%)"


def _mark(label: str) -> str:
    return f'<span class="mark">{label}</span>'


def _quoted(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return escape(text if len(text) <= 80 else text[:79] + "…")


def bar(share: float) -> str:
    return f'<div class="track"><div class="bar" style="width:{share:.1%}"></div></div>'


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"

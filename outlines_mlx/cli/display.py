"""Results on a terminal or in a pipe. Users' and models' text only enters through `printable`."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..results import Answer, Completion, Decision, Extraction, Ranking, Token, review, views
from .console import printable, say

# Blue to red, which people with red-green blindness can tell apart, legible on dark and light.
_COLOURS = ((0.8, "dodger_blue1"), (0.5, "dark_cyan"), (0.2, "dark_orange3"), (0.0, "red1"))
_EIGHTHS = " ▏▎▍▌▋▊▉"
_BAR_WIDTH = 24
_FIGURES = ("probability", "confidence", "log-prob")


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)

    def tokens(self, tokens: Iterable[Token]) -> None:
        """Each token as it comes, coloured by its probability."""
        token = None
        try:
            for token in tokens:
                style = "dim" if token.forced else _colour(token.probability)
                self._console.out(printable(token.text, keep="\n\t"), style=style, end="")
        finally:
            if token:  # An error, too, starts on a line of its own.
                self._console.out()

    def ranking(self, ranking: Ranking, shares: Mapping[str, float]) -> None:
        logprobs = {each.text: f"{each.logprob:.2f}" for each in ranking}
        rows = [(text, *self._share(share), logprobs[text]) for text, share in shares.items()]
        self.table(["choice", "", "probability", "log-prob"], rows)

    def decision(self, decision: Decision) -> None:
        rows: list[Sequence[str | Text]] = []
        for name, answer in decision.items():
            for text, share, is_chosen in views.bars(answer):
                option = Text(printable(text), "bold" if is_chosen else "")
                rows.append((name, option, *self._share(share)))
                name = ""
            rows.append(("", "", Text("\n".join(views.remarks(answer)), "dim"), ""))
        self.table(["question", "option", "", "probability"], rows)

    def details(self, completion: Completion, calibrated: Mapping[str, Answer]) -> None:
        """What follows generated text: the reasoning behind it, its fields, and a key."""
        if completion.reasoning:
            reasoning = printable(completion.reasoning.strip(), keep="\n\t")
            self._console.out(f"\nreasoning: {reasoning}", style="dim")
        parents = {pointer.rpartition("/")[0] for pointer in completion.fields}
        rows = [
            (pointer[1:], _quoted(field.value), *self._share(field.confidence))
            if (answer := calibrated.get(pointer)) is None
            else (pointer[1:], _marked(field.value, answer), *self._share(answer.confidence))
            for pointer, field in completion.fields.items()
            if pointer not in parents
        ]
        if rows:
            self._console.out()
            self.table(["field", "value", "", "confidence"], rows)
        key = Text(f"\n{len(completion.tokens):,} tokens, log-prob {completion.logprob:.2f}")
        key.append("\ncolour by probability:")
        for least, colour in _COLOURS:
            key.append(f" {least:.0%}+" if least else " below", colour)
        if any(token.forced for token in completion.tokens):
            key.append(" forced", "dim")
        self._console.print(key)

    def extraction(self, result: Extraction, title: str | None) -> None:
        """The doubtful values first."""
        if title:
            self._console.out(f"\n{printable(title)}", style="bold")
        rows = []
        for _, name, field in review.entries(result):
            value = Text(printable(_quoted(field.value)))
            if field.reason:
                value.append(f" (not accepted: {field.reason})", "dim")
            page = f"page {field.places[0].page}" if field.places else ""
            rows.append((name, value, *self._share(field.confidence), page))
        self.table(["field", "value", "", "confidence", ""], rows)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
        table = Table(box=None, pad_edge=False)
        for name in header:
            is_figure = name in _FIGURES
            table.add_column(
                name,
                justify="right" if is_figure else "left",
                no_wrap=is_figure or not name,
                overflow="fold",
            )
        for row in rows:
            table.add_row(*(Text(printable(c)) if isinstance(c, str) else c for c in row))
        self._console.print(table)

    def _share(self, probability: float) -> tuple[Text, str]:
        width = min(_BAR_WIDTH, self._console.width // 4)
        full, part = divmod(round(probability * width * 8), 8)
        bar = "#" * full if self._console.options.ascii_only else "█" * full + _EIGHTHS[part]
        return Text(bar.ljust(width)[:width], _colour(probability)), f"{probability:.1%}"


def _colour(probability: float | None) -> str:
    if probability is None:
        return "none"
    return next(colour for least, colour in _COLOURS if probability >= least)


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _marked(value: object, answer: Answer) -> Text:
    text = Text(printable(_quoted(value)))
    return text if answer.accepted else text.append(f" (not accepted: {answer.reason})", "dim")


def tell_verdict(reason: str | None, screen: Screen | None) -> None:
    """On the whole row, which may be held back though each of its answers is accepted."""
    line = f"the whole row is not accepted: {reason}" if reason else "the whole row is accepted"
    if screen:
        print(line)
    elif reason:
        say(line)


def print_alternatives(completion: Completion, screen: Screen | None) -> None:
    """Each token that was not forced, its probability, and the likeliest tokens in its place."""
    rows = []
    for token in completion.tokens:
        if token.probability is not None and not token.forced:
            others = "  ".join(
                f"{_quoted(each.text)} {math.exp(each.constrained_logprob):.1%}"
                for each in token.alternatives
            )
            rows.append((_quoted(token.text), f"{token.probability:.1%}", others))
    if screen:
        screen.table(["token", "probability", "alternatives"], rows)
    else:
        print_rows(rows)


def print_rows(rows: Iterable[Sequence[str]]) -> None:
    """Tab-separated, one line a row."""
    for row in rows:
        print("\t".join(map(printable, row)))


def print_figures(figures: Mapping[str, object]) -> None:
    """Aligned for people, tab-separated in a pipe."""
    shown = {name: _figure(value) for name, value in figures.items()}
    if not sys.stdout.isatty():
        print_rows(shown.items())
        return
    width = max(map(len, shown))
    for name, value in shown.items():
        print(f"{name.replace('_', ' '):{width}}  {printable(value)}")


def _figure(value: object) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

"""A command on one prompt."""

import argparse
import json
import os
import sys

from ..results import Completion, Ranking
from . import display, models
from .decoding import decode
from .failures import CommandError, Status, UsageError, say
from .ranks import is_launched
from .tasks import Choice, Generate, Item, Result, Task


def run(task: Task, args: argparse.Namespace) -> Status:
    if is_launched():
        raise UsageError("ranks share the rows of a file, so under a launcher --input is needed")
    item = Item(_text(args))
    task.prepare(models.load(args))
    screen = display.Screen() if sys.stdout.isatty() and not args.json else None

    outcome: Result | Exception
    if screen and isinstance(task, Generate):
        stream = task.stream(item)
        screen.tokens(stream)
        assert stream.completion is not None
        outcome = stream.completion
    else:
        (outcome,) = task.run([item])
    result = outcome if isinstance(outcome, Exception) else task.finish(outcome)
    if isinstance(result, Exception):
        raise result

    if args.json:
        print(json.dumps(result.to_dict() | task.remarks(result)))
    elif isinstance(result, Ranking):
        assert isinstance(task, Choice)
        _show_ranking(result, task, screen)
    else:
        _show_completion(result, task, screen)
    if args.html:
        args.html.write_text(result.to_html(), encoding="utf-8")
    return Status.OK


def _text(args: argparse.Namespace) -> str:
    what = "text" if args.command == "score" else "prompt"
    text = args.text
    if text is None and sys.stdin.isatty():
        raise UsageError(f"give a {what} as an argument or on standard input, or use --input")
    if text in (None, "-"):
        # `echo` and editors end the last line; that is no part of the text.
        text = decode(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    elif os.path.isfile(text):
        say(f"the {what} is the name {text!r} itself; to read that file, use < or --input")
    if not text:
        raise CommandError(f"the {what} is empty")
    return text


def _show_ranking(ranking: Ranking, task: Choice, screen: display.Screen | None) -> None:
    if screen:
        screen.ranking(ranking)
    elif not task.abstains(ranking):
        display.print_rows((each.text, f"{each.probability:.6g}") for each in ranking)
    if task.abstains(ranking):
        say(
            f"abstained: the best choice, {ranking.best.text!r}, has a probability of "
            f"{ranking.best.probability:.3g}, below {task.args.min_probability:g}"
        )


def _show_completion(completion: Completion, task: Task, screen: display.Screen | None) -> None:
    if not isinstance(task, Generate):
        if screen:
            screen.tokens(completion.tokens)
            print()
        display.print_figures(task.cells(completion, {}))
    elif screen:
        screen.details(completion)
    else:
        print(completion.text)
    if task.args.top_logprobs:
        rows = display.alternatives(completion)
        if screen:
            screen.table(["token", "probability", "alternatives"], rows)
        else:
            display.print_rows(rows)
    if completion.finish_reason == "length":
        say(f"the output reached its limit after {len(completion.tokens):,} tokens")

"""A command on one prompt."""

import argparse
import json
import os
import sys

from ..files import write_text
from ..pictures import Picture
from ..results import Completion
from . import display, models
from .commands.base import Command, Query
from .console import printable, say
from .errors import CommandError, Status, UsageError
from .jobs.documents import open_input
from .jobs.processes import is_launched
from .readers.text import decode


def run(command: Command, args: argparse.Namespace) -> Status:
    if is_launched():
        raise UsageError("ranks share the rows of a file, so under a launcher --input is needed")
    query = _query(command, args)
    command.prepare(models.load(args))
    screen = display.Screen() if sys.stdout.isatty() and not args.json else None
    outcome = command.run_one(query, screen)
    result = outcome if isinstance(outcome, Exception) else command.finish(outcome)
    if isinstance(result, Exception):
        raise result

    if args.json:
        record = command.record(result)
        print(json.dumps(record.pop("result") | record))
    else:
        command.show(result, screen)
    if isinstance(result, Completion) and not args.json:
        if args.top_logprobs:
            display.print_alternatives(result, screen)
        if result.finish_reason == "length":
            say(f"the output reached its limit after {len(result.tokens):,} tokens")
    if args.html:
        write_text(args.html, command.to_html(result))
    return Status.OK


def show_prompt(command: Command, args: argparse.Namespace, query: Query | None = None) -> Status:
    """Of a file, that of the first row that has one."""
    if args.input:
        queries = (row.query for row in open_input(args, command.query))
        if not (query := next((each for each in queries if isinstance(each, Query)), None)):
            raise CommandError(f"no row of {args.input} makes a prompt")
    query = query or _query(command, args)
    command.prepare(models.load(args))
    text = command.render(query)
    if sys.stdout.isatty():
        print(printable(text, keep="\n\t"))
    else:
        sys.stdout.write(text)  # A line break after it would pass for part of the prompt.
    return Status.OK


def _query(command: Command, args: argparse.Namespace) -> Query:
    images = args.image or []
    for path in images:
        Picture.open(path)  # Before the model is loaded.
    is_only_pictures = images and args.command == "decide" and args.text is None
    return command.query(Query("" if is_only_pictures else _text(args), images=images))


def _text(args: argparse.Namespace) -> str:
    what = "text" if args.command in ("score", "decide") else "prompt"
    text = args.text
    if text is None and sys.stdin.isatty():
        raise UsageError(f"give a {what} as an argument or on standard input, or use --input")
    if text in (None, "-"):
        # `echo` and editors end the last line; that is no part of the text.
        pieces = decode([sys.stdin.buffer.read()], args.encoding, "standard input")
        text = "".join(pieces).removesuffix("\n")
    elif "." in text and os.path.isfile(text):
        raise UsageError(
            f"the {what} {text!r} is the name of a file; to read that file, use < or --input, "
            "and to use the name itself, send it to standard input"
        )
    if not text:
        raise CommandError(f"the {what} is empty")
    return text

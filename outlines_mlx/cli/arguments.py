"""The commands and their flags. A flag that is left out is None, so the library's default holds."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__, options
from ..options import OPTIONS
from . import check, conflicts, extraction_flags, flags, label_flags, serve
from .errors import UsageError

_EXAMPLES = """examples:
  outlines-mlx choice "Is the sky blue?" --choice yes --choice no
  outlines-mlx generate "In which year did Rome fall?" --regex '[0-9]{3}'
  outlines-mlx score --input tickets.csv --column text --output perplexities.csv

outlines-mlx COMMAND --help lists a command's flags."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # Or --top would pass for --top-k.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would point at the help that lists only the commands.
        hint = "" if unknown[0].startswith("-") else "; a text of several words needs quotes"
        raise UsageError(
            f"unrecognized arguments: {' '.join(unknown)}{hint} "
            f"(see {parser.prog} {args.command} --help)"
        )
    conflicts.check(args)
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="outlines-mlx",
        description="Constrained generation with log-probabilities, on one prompt or a whole file.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_flags in [
        ("check", "test and time a model on this device", check.add_flags),
        ("choice", "rank choices by how likely each is as the answer", _choice),
        ("decide", "answer typed questions about a text, with probabilities", _decide),
        ("evaluate", "measure a job's results against labels, and calibrate them", _evaluate),
        ("extract", "read a record from each document", extraction_flags.add_extract),
        ("fit", "learn to answer questions, or to extract records, from a labelled file", _fit),
        ("generate", "write text, free or under a regex, JSON Schema or grammar", _generate),
        ("label", "label rows until a decider is certified", label_flags.add_flags),
        ("run", "run a task of your own on every row of a file", _run),
        ("score", "give the likelihood and perplexity of a text", _score),
        ("serve", "answer OpenAI's and Anthropic's clients", serve.add_flags),
    ]:
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_flags(command)
        if name != "evaluate":
            flags.add_model(command)
    return parser


def _choice(parser: argparse.ArgumentParser) -> None:
    flags.add_text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("choices")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--choice", action="append", **flags.TEXT, help="one choice; repeat it for each")
    add("--choices-file", **flags.FILE, help="one choice a line, or a JSON list")
    add = group.add_argument
    add("--top", **flags.COUNT, help="keep only the best N")
    add("--min-probability", **flags.ruled(options.SHARE), help="abstain if the best is below X")
    add("--prior", type=flags.filled, metavar="batch|FILE", help=OPTIONS["prior"].help)
    add("--calibration", **flags.CALIBRATION)
    flags.add_options(parser, options.RankOptions, without=["k"])
    flags.add_files(parser)(
        "--label-column", **flags.NAME, help="the true labels: report the accuracy"
    )


def _decide(parser: argparse.ArgumentParser) -> None:
    flags.add_text_and_result(parser, "TEXT")
    group = parser.add_argument_group("questions")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--questions", **flags.QUESTIONS)
    add("--decider", **flags.FILE, help="answer with what fit has saved")
    group.add_argument("--wording", **flags.WORDING)
    group.add_argument("--calibration", **flags.CALIBRATION)
    flags.add_options(parser, options.PromptOptions)
    flags.add_files(parser)


def _fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, **flags.INPUT)
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--questions", **flags.QUESTIONS)
    either("--schema", **flags.FILE, help="learn to extract records of this JSON Schema")
    extraction_flags.add_own(parser)
    add("--output", required=True, **flags.FILE, help="where to save the decider or extractor")
    add("--label-column", **flags.LABELS, help="the true answers (default: each question's name)")
    add("--certify", **flags.FILE, help="rows that set the threshold (default: a part of --input)")
    label_flags.add_encoder(parser)
    flags.add_promise_and_report(parser)
    add("--wording", **flags.WORDING)
    add("--system", **flags.SYSTEM)
    flags.add_columns(parser.add_argument_group("reading the rows").add_argument)
    flags.add_options(parser, options.PromptOptions)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=flags.path, metavar="RESULTS", help="the output of a job")
    add("--label-column", required=True, **flags.LABELS, help="the input's column of true answers")
    add("--save", **flags.FILE, help="calibrate, and save the calibration")
    add("--calibration", **flags.FILE, help="measure this calibration on these rows")
    add("--min-probability", **flags.ruled(options.SHARE), help="measure accepting from X on")
    flags.add_promise_and_report(parser)


def _generate(parser: argparse.ArgumentParser) -> None:
    flags.add_text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("constraint")
    add = group.add_mutually_exclusive_group().add_argument
    add("--regex", type=flags.valid_text, metavar="PATTERN", help="the output matches this in full")
    add("--schema", **flags.FILE, help="the output is JSON, valid under this JSON Schema")
    add("--grammar", **flags.FILE, help="the output follows this Lark grammar")
    add("--quote", **flags.SWITCH, help="the output stands in the source")
    add = group.add_argument
    add(
        "--spans",
        **flags.SWITCH,
        help="in a .csv output, say where each value stands in the source",
    )
    add("--extra-keys", **flags.SWITCH, help="allow keys that the schema does not list")
    add("--whitespace-pattern", metavar="PATTERN", help="the whitespace allowed in the JSON")
    add("--calibration", **flags.CALIBRATION)
    flags.add_options(parser, options.CompleteOptions, without=["end", "by"])
    flags.add_files(parser)("--source-column", **flags.SOURCE_COLUMN)


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="FILE.py:CLASS", help="a subclass of tasks.Task, built as CLASS(model)")
    add("--calibration", **flags.CALIBRATION)
    add("--json", **flags.SWITCH, help="print the job's summary as JSON")
    flags.add_files(parser)
    parser.set_defaults(**dict.fromkeys(["text", "system", "chat", "html", "show_prompt"]))


def _score(parser: argparse.ArgumentParser) -> None:
    flags.add_text_and_result(parser, "TEXT")
    add = parser.add_argument
    add("--prompt", type=flags.filled, metavar="TEXT", help="score the text as the answer to this")
    add("--schema", **flags.FILE, help="the text is JSON under this schema: score its fields too")
    flags.add_options(parser, options.ScoreOptions)
    add = flags.add_files(parser)
    add("--prompt-column", **flags.NAME, help="each text is the answer to this column")
    add("--source-column", **flags.SOURCE_COLUMN)

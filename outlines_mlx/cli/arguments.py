"""The commands and their flags. A flag that is left out is None, so the library's default holds."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .conflicts import check
from .failures import UsageError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "lines", "xlsx", "parquet")

_EXAMPLES = """examples:
  outlines-mlx choice "Is the sky blue?" --choice yes --choice no
  outlines-mlx generate "In which year did Rome fall?" --regex '[0-9]{3}'
  outlines-mlx score --input tickets.csv --column text --output perplexities.csv

outlines-mlx COMMAND --help lists a command's flags."""
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_EITHER_WAY: dict[str, Any] = {"action": argparse.BooleanOptionalAction}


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
    check(args)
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
        ("choice", "rank choices by how likely each is as the answer", _choice),
        ("generate", "write text, free or under a regex, JSON Schema or grammar", _generate),
        ("score", "give the likelihood and perplexity of a text", _score),
        ("serve", "answer OpenAI-style requests over HTTP", _serve),
    ]:
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_flags(command)
        _model(command)
    return parser


def _choice(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("choices")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--choice", action="append", **_TEXT, help="one choice; repeat it for each")
    add("--choices-file", **_FILE, help="one choice a line, or a JSON list")
    add = group.add_argument
    add("--top", type=_COUNT, metavar="N", help="keep only the best N")
    add("--min-probability", type=_SHARE, metavar="P", help="abstain if the best is below P")
    add("--prior", type=_filled, metavar="batch|FILE", help="correct the model's bias to a label")
    add("--by", choices=("sum", "token_mean", "byte_mean"), help="what to rank by (default: sum)")
    add("--end", **_EITHER_WAY, help="count stopping after the choice (default: in a chat)")
    _sampling(parser, "sampling, of the reasoning only")
    _files(parser)("--label-column", **_NAME, help="the true labels: report the accuracy")


def _generate(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("constraint")
    add = group.add_mutually_exclusive_group().add_argument
    add("--regex", type=_text, metavar="PATTERN", help="the output matches this in full")
    add("--schema", **_FILE, help="the output is JSON, valid under this JSON Schema")
    add("--grammar", **_FILE, help="the output follows this Lark grammar")
    add = group.add_argument
    add("--rank-fields", **_SWITCH, help="decide enum and boolean fields by ranking whole values")
    add("--extra-keys", **_SWITCH, help="allow keys that the schema does not list")
    add("--whitespace-pattern", metavar="PATTERN", help="the whitespace allowed in the JSON")
    add("--retries", type=int, metavar="N", help="attempts after a rejected output (default: 8)")
    add("--fast-forward", **_EITHER_WAY, help="feed forced tokens together (default: yes)")
    add = parser.add_argument_group("length").add_argument
    add("--max-tokens", type=int, metavar="N", help="the most tokens to write (default: 1024)")
    add("--stop-at", action="append", **_TEXT, help="end before this text; may be repeated")
    add("--on-limit", choices=("stop", "close"), help="close: finish validly at --max-tokens")
    _sampling(parser, "sampling (default: greedy)")
    _files(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "TEXT")
    add = parser.add_argument_group("scoring").add_argument
    add("--prompt", type=_filled, metavar="TEXT", help="score the text as the answer to this")
    add("--end", **_SWITCH, help="count the end token too")
    add("--stride", type=int, metavar="N", help="step between windows of a text past the context")
    _files(parser)("--prompt-column", **_NAME, help="each text is the answer to this column")


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_PORT, default=8080, help="the port to listen on (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this bearer token")


def _text_and_result(parser: argparse.ArgumentParser, name: str) -> None:
    parser.usage = f"%(prog)s [{name} | --input FILE --output FILE] [options]"
    add = parser.add_argument
    add("text", nargs="?", type=_text, metavar=name, help="if - or left out, standard input")
    add("--system", **_TEXT, help="a system message before the prompt")
    add("--chat", **_EITHER_WAY, help="wrap the prompt in the chat template (default: if any)")
    add("--top-logprobs", type=int, metavar="N", help="report N alternatives for each token")
    add("--json", **_SWITCH, help="print the result, or a job's summary, as JSON")
    add("--html", **_FILE, help="also write the result as a page")


def _sampling(parser: argparse.ArgumentParser, title: str) -> None:
    add = parser.add_argument_group("reasoning").add_argument
    add("--thinking", **_SWITCH, help="reason freely before answering")
    add("--thinking-budget", type=_COUNT, metavar="N", help="the same, for at most N tokens")
    add = parser.add_argument_group(title).add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="draw among those at least P times the best")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")
    add(
        "--logit-bias", type=_bias, action="append", metavar="ID=BIAS", help="shift a token's logit"
    )


def _files(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    about = "Run every row of a file. If the job is interrupted, the same command resumes it."
    add = parser.add_argument_group("a whole file", about).add_argument
    add("--input", **_FILE, help="JSON Lines, JSON, CSV, TSV, plain lines, xlsx or Parquet")
    add("--output", **_FILE, help="a .jsonl or .csv file")
    add("--column", **_NAME, help="the column that holds the text (default: text)")
    add("--template", **_TEXT, help="build the text from columns: 'Title: {title}'")
    add("--input-format", choices=INPUT_FORMATS, help="(default: by the file's name)")
    add("--encoding", metavar="NAME", help="(default: UTF-8, UTF-16 or Windows-1252, detected)")
    add("--sheet", **_NAME, help="the sheet of a workbook (default: the one that fits)")
    add("--overwrite", **_SWITCH, help="discard the existing output and start again")
    return add


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--adapter-path", type=_path, metavar="FOLDER", help="a LoRA adapter trained with mlx-lm")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="the precision to run in")
    add("--chat-template", type=_filled, metavar="FILE|JINJA", help="replace the model's template")
    add("--end-token", action="append", metavar="NAME|ID", help="also stop here; may be repeated")
    add("--context-length", type=_LENGTH, metavar="N", help="the most tokens that the model sees")
    add("--trust-remote-code", **_SWITCH, help="run the Python code that comes with the model")


def _within(kind: type, least: float, most: float, expected: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return convert


def _filled(text: str) -> str:
    if not text:  # An unset shell variable must not pass for a flag that was left out.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:  # Python keeps the bytes that it cannot decode as surrogates.
        encoding = sys.getfilesystemencoding().upper()
        raise argparse.ArgumentTypeError(f"it is not {encoding} text") from None
    return text


def _path(text: str) -> Path:
    return Path(_filled(text)).expanduser()


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 42=-5, not {text!r}") from None


_FILE: dict[str, Any] = {"type": _path, "metavar": "FILE"}
_NAME: dict[str, Any] = {"type": _filled, "metavar": "NAME"}
_TEXT: dict[str, Any] = {"type": _text, "metavar": "TEXT"}
_LENGTH = _within(int, 2, float("inf"), "an integer of at least 2")
_COUNT = _within(int, 1, float("inf"), "an integer of at least 1")
_SHARE = _within(float, 0, 1, "between 0 and 1")
_PORT = _within(int, 0, 65535, "a port number")

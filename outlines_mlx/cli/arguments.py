"""The commands and their flags. A flag that is left out is None, so the library's default holds."""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__, options
from ..options import OPTIONS, Rule
from .conflicts import check
from .errors import UsageError, flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "lines", "xlsx", "parquet")

_EXAMPLES = """examples:
  outlines-mlx choice "Is the sky blue?" --choice yes --choice no
  outlines-mlx generate "In which year did Rome fall?" --regex '[0-9]{3}'
  outlines-mlx score --input tickets.csv --column text --output perplexities.csv

outlines-mlx COMMAND --help lists a command's flags."""
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}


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
        ("decide", "answer typed questions about a text, with probabilities", _decide),
        ("evaluate", "measure a job's results against labels, and calibrate them", _evaluate),
        ("fit", "learn to answer typed questions from a labelled file", _fit),
        ("generate", "write text, free or under a regex, JSON Schema or grammar", _generate),
        ("run", "run a task of your own on every row of a file", _run),
        ("score", "give the likelihood and perplexity of a text", _score),
        ("serve", "answer OpenAI-style requests over HTTP", _serve),
    ]:
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_flags(command)
        if name != "evaluate":
            _model(command)
    return parser


def _choice(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("choices")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--choice", action="append", **_TEXT, help="one choice; repeat it for each")
    add("--choices-file", **_FILE, help="one choice a line, or a JSON list")
    add = group.add_argument
    add("--top", **_COUNT, help="keep only the best N")
    add("--min-probability", **_ruled(options.SHARE), help="abstain if the best is below X")
    add("--prior", type=_filled, metavar="batch|FILE", help=OPTIONS["prior"].help)
    add("--calibration", **_CALIBRATION)
    _options(parser, options.RankOptions, without=["k"])
    _files(parser)("--label-column", **_NAME, help="the true labels: report the accuracy")


def _decide(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "TEXT")
    group = parser.add_argument_group("questions")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--questions", **_QUESTIONS)
    add("--decider", **_FILE, help="answer with what fit has saved")
    group.add_argument("--wording", **_WORDING)
    group.add_argument("--calibration", **_CALIBRATION)
    _options(parser, options.PromptOptions)
    _files(parser)


def _fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, **_INPUT)
    add("--questions", required=True, **_QUESTIONS)
    add("--output", required=True, **_FILE, help="where to save the decider")
    add("--label-column", **_LABELS, help="the true answers (default: each question's name)")
    add("--certify", **_FILE, help="rows that set the threshold (default: a part of --input)")
    _promise_and_report(parser)
    add("--wording", **_WORDING)
    add("--system", **_SYSTEM)
    _columns(parser.add_argument_group("reading the rows").add_argument)
    _options(parser, options.PromptOptions)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=_path, metavar="RESULTS", help="the output of a job")
    add("--label-column", required=True, **_LABELS, help="the input's column of true answers")
    add("--save", **_FILE, help="calibrate, and save the calibration")
    add("--calibration", **_FILE, help="measure this calibration on these rows")
    add("--min-probability", **_ruled(options.SHARE), help="measure accepting from X on")
    _promise_and_report(parser)


def _promise_and_report(parser: argparse.ArgumentParser) -> None:
    add, fraction = parser.add_argument, _ruled(_FRACTION)
    add("--max-error", **fraction, help="promise at most X wrong among accepted (default: 0.05)")
    add("--confidence", **fraction, help="how sure that promise is (default: 0.95)")
    add(
        "--min-recall",
        **_RECALL,
        help="promise to catch a share R of a label's rows",
    )
    add("--json", **_SWITCH, help="print the report as JSON")
    add("--html", **_FILE, help="also write the report as a page")
    add("--overwrite", **_SWITCH, help="replace a file that is no earlier one of its kind")


def _generate(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "PROMPT")
    group = parser.add_argument_group("constraint")
    add = group.add_mutually_exclusive_group().add_argument
    add("--regex", type=_text, metavar="PATTERN", help="the output matches this in full")
    add("--schema", **_FILE, help="the output is JSON, valid under this JSON Schema")
    add("--grammar", **_FILE, help="the output follows this Lark grammar")
    add("--quote", **_SWITCH, help="the output stands in the source")
    add = group.add_argument
    add("--spans", **_SWITCH, help="in a .csv output, say where each value stands in the source")
    add("--extra-keys", **_SWITCH, help="allow keys that the schema does not list")
    add("--whitespace-pattern", metavar="PATTERN", help="the whitespace allowed in the JSON")
    add("--calibration", **_CALIBRATION)
    _options(parser, options.CompleteOptions, without=["end", "by"])
    _files(parser)("--source-column", **_SOURCE_COLUMN)


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="FILE.py:CLASS", help="a subclass of tasks.Task, built as CLASS(model)")
    add("--calibration", **_CALIBRATION)
    add("--json", **_SWITCH, help="print the job's summary as JSON")
    _files(parser)
    parser.set_defaults(**dict.fromkeys(["text", "system", "chat", "html", "show_prompt"]))


def _score(parser: argparse.ArgumentParser) -> None:
    _text_and_result(parser, "TEXT")
    add = parser.add_argument
    add("--prompt", type=_filled, metavar="TEXT", help="score the text as the answer to this")
    add("--schema", **_FILE, help="the text is JSON under this schema: score its fields too")
    _options(parser, options.ScoreOptions)
    add = _files(parser)
    add("--prompt-column", **_NAME, help="each text is the answer to this column")
    add("--source-column", **_SOURCE_COLUMN)


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", **_PORT, default=8080, help="the port to listen on (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this bearer token")
    add("--rank-fields", action=argparse.BooleanOptionalAction, help=OPTIONS["rank_fields"].help)
    add("--decider", **_FILE, help="answer its questions with what fit has saved")
    add("--calibration", **_FILE, help="say which answers it accepts")


def _text_and_result(parser: argparse.ArgumentParser, name: str) -> None:
    parser.usage = f"%(prog)s [{name} | --input FILE --output FILE] [options]"
    add = parser.add_argument
    add("text", nargs="?", type=_text, metavar=name, help="if - or left out, standard input")
    add("--system", **_SYSTEM)
    add("--image", action="append", **_FILE, help="a picture before the text; may be repeated")
    add("--json", **_SWITCH, help="print the result, or a job's summary, as JSON")
    add("--show-prompt", **_SWITCH, help="print what the model is fed, and do not run it")
    add("--html", **_FILE, help="also write the result as a page")


def _options(parser: argparse.ArgumentParser, accepted: type, without: Sequence[str] = ()) -> None:
    """A flag for each library option in `accepted` whose value can be typed."""
    title = "of the reasoning only" if accepted is options.RankOptions else "greedy by default"
    general, sampling = map(parser.add_argument_group, ["decoding", f"sampling, {title}"])
    for name in (name for name in accepted.__annotations__ if name not in without):
        default, rule, about, *_ = OPTIONS[name]
        group = sampling if name in options.SamplingOptions.__annotations__ else general
        add = functools.partial(group.add_argument, flag(name))
        about += f" (default: {default})" if default else ""
        if name == "thinking":
            add(**_SWITCH, help=about)
            group.add_argument("--thinking-budget", **_COUNT, help="the same, for at most N tokens")
        elif name == "template_kwargs":
            add(type=_json_object, metavar="JSON", help=f"{about}: '{{\"name\": value}}'")
        elif name in _REPEATED:
            add(action="append", **_REPEATED[name], help=f"{about}; may be repeated")
        elif rule is options.SWITCH:
            add(action=argparse.BooleanOptionalAction, help=about)
        elif rule.placeholder:
            add(type=rule.convert, metavar=rule.placeholder, help=about)


def _files(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    about = "Run every row of a file. If the job is interrupted, the same command resumes it."
    add = parser.add_argument_group("a whole file", about).add_argument
    add("--input", **_INPUT)
    add("--output", **_FILE, help="a .jsonl or .csv file")
    _columns(add)
    add("--overwrite", **_SWITCH, help="replace an existing --output or --html file")
    add("--retry-failed", **_SWITCH, help="run the rows that failed again, and keep the others")
    return add


def _columns(add: Callable[..., Any]) -> None:
    add("--column", **_NAME, help="the column that holds the text (default: text)")
    add("--template", **_TEXT, help="build the text from columns: 'Title: {title}'")
    add("--image-column", **_NAME, help="the column with the path of each row's picture")
    add("--input-format", choices=INPUT_FORMATS, help="(default: by the file's name)")
    add("--encoding", **_ENCODING, help="of text without a byte-order mark (default: UTF-8)")
    add("--sheet", **_NAME, help="the sheet of a workbook (default: the one that fits)")


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add(
        "--adapter-path",
        type=_path,
        metavar="FOLDER",
        help="a LoRA adapter trained with mlx-lm or PEFT",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="the precision to run in")
    add("--chat-template", type=_filled, metavar="FILE|JINJA", help="replace the model's template")
    add("--end-token", action="append", metavar="NAME|ID", help="also stop here; may be repeated")
    add("--context-length", **_ruled(options.at_least(2)), help="the most tokens the model sees")
    add("--reasoning-markers", **_MARKERS, help="for reasoning that the template does not show")
    add("--vision", **_VISION, help="load it to read pictures, with any settings for its processor")
    add("--trust-remote-code", **_SWITCH, help="run the Python code that comes with the model")


def _ruled(rule: Rule) -> dict[str, Any]:
    def convert(text: str) -> object:
        with contextlib.suppress(ValueError):
            if rule.is_legal(value := rule.convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule.expected}, not {text!r}")

    return {"type": convert, "metavar": rule.placeholder}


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


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"there is no encoding {name!r}") from None
    return name


def _path(text: str) -> Path:
    return Path(_filled(text)).expanduser()


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 42=-5, not {text!r}") from None


def _recall(text: str) -> tuple[str, float]:
    label, _, share = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if label and 0 <= float(share) < 1:
            return label, float(share)
    raise argparse.ArgumentTypeError(f"must be like spam=0.95, and below 1, not {text!r}")


def _json_object(text: str) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r:.60}")


_FILE: dict[str, Any] = {"type": _path, "metavar": "FILE"}
_NAME: dict[str, Any] = {"type": _filled, "metavar": "NAME"}
_ENCODING: dict[str, Any] = {"type": _encoding, "metavar": "NAME"}
_TEXT: dict[str, Any] = {"type": _text, "metavar": "TEXT"}
_MARKERS: dict[str, Any] = {"type": _filled, "nargs": 2, "metavar": ("OPEN", "CLOSE")}
_LABELS: dict[str, Any] = {"type": _filled, "action": "append", "metavar": "[QUESTION=]COLUMN"}
_RECALL: dict[str, Any] = {"type": _recall, "action": "append", "metavar": "[QUESTION=]LABEL=R"}
_INPUT: dict[str, Any] = _FILE | {
    "help": "JSON Lines, JSON, CSV, TSV, plain lines, xlsx or Parquet"
}
_QUESTIONS: dict[str, Any] = _FILE | {"help": "the questions by name, in JSON or YAML"}
_WORDING: dict[str, Any] = _FILE | {"help": "replace words of the prompt, in JSON or YAML"}
_CALIBRATION: dict[str, Any] = _FILE | {
    "help": "accept only what is safe, by what evaluate has saved"
}
_SOURCE_COLUMN: dict[str, Any] = _NAME | {"help": "the column that values are taken from"}
_SYSTEM: dict[str, Any] = _TEXT | {"help": "a system message before the prompt"}
_VISION: dict[str, Any] = {"type": _json_object, "nargs": "?", "const": {}, "metavar": "JSON"}
_COUNT = _ruled(options.at_least(1))
_FRACTION = Rule("above 0 and below 1", lambda share: 0 < share < 1, float, "X")
_PORT = _ruled(Rule("a port number", lambda port: 0 <= port <= 65535, int, "PORT"))
# Options whose value is built up from several uses of the flag.
_REPEATED = {"stop_at": _TEXT, "logit_bias": {"type": _bias, "metavar": "ID=BIAS"}}

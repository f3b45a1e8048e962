"""The flags that several commands share, and how their values are read."""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import options
from ..options import OPTIONS, Rule
from .errors import flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "lines", "xlsx", "parquet")


def add_text_and_result(parser: argparse.ArgumentParser, name: str) -> None:
    parser.usage = f"%(prog)s [{name} | --input FILE --output FILE] [options]"
    add = parser.add_argument
    add("text", nargs="?", type=valid_text, metavar=name, help="if - or left out, standard input")
    add("--system", **SYSTEM)
    add("--image", action="append", **FILE, help="a picture before the text; may be repeated")
    add("--json", **SWITCH, help="print the result, or a job's summary, as JSON")
    add("--show-prompt", **SWITCH, help="print what the model is fed, and do not run it")
    add("--html", **FILE, help="also write the result as a page")


def add_options(
    parser: argparse.ArgumentParser, accepted: type, without: Sequence[str] = ()
) -> None:
    """A flag for each library option in `accepted` whose value can be typed."""
    title = "of the reasoning only" if accepted is options.RankOptions else "greedy by default"
    general, sampling = map(parser.add_argument_group, ["decoding", f"sampling, {title}"])
    for name in (name for name in accepted.__annotations__ if name not in without):
        default, rule, about, *_ = OPTIONS[name]
        group = sampling if name in options.SamplingOptions.__annotations__ else general
        add = functools.partial(group.add_argument, flag(name))
        about += f" (default: {default})" if default else ""
        if name == "thinking":
            add(**SWITCH, help=about)
            group.add_argument("--thinking-budget", **COUNT, help="the same, for at most N tokens")
        elif name == "template_kwargs":
            add(type=_json_object, metavar="JSON", help=f"{about}: '{{\"name\": value}}'")
        elif name in _REPEATED:
            add(action="append", **_REPEATED[name], help=f"{about}; may be repeated")
        elif rule is options.SWITCH:
            add(action=argparse.BooleanOptionalAction, help=about)
        elif rule.placeholder:
            add(type=rule.convert, metavar=rule.placeholder, help=about)


def add_files(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    about = "Run every row of a file. If the job is interrupted, the same command resumes it."
    add = parser.add_argument_group("a whole file", about).add_argument
    add("--input", **INPUT)
    add("--output", **FILE, help="a .jsonl or .csv file")
    add_columns(add)
    add("--overwrite", **SWITCH, help="replace an existing --output or --html file")
    add("--retry-failed", **SWITCH, help="run the rows that failed again, and keep the others")
    return add


def add_columns(add: Callable[..., Any]) -> None:
    add("--column", **NAME, help="the column that holds the text (default: text)")
    add("--template", **TEXT, help="build the text from columns: 'Title: {title}'")
    add("--image-column", **NAME, help="the column with the path of each row's picture")
    add("--input-format", choices=INPUT_FORMATS, help="(default: by the file's name)")
    add("--encoding", **ENCODING, help="of text without a byte-order mark (default: UTF-8)")
    add("--sheet", **NAME, help="the sheet of a workbook (default: the one that fits)")


def add_promise_and_report(parser: argparse.ArgumentParser) -> None:
    add, fraction = parser.add_argument, ruled(_FRACTION)
    add("--max-error", **fraction, help="promise at most X wrong among accepted (default: 0.05)")
    add("--confidence", **fraction, help="how sure that promise is (default: 0.95)")
    add(
        "--min-recall",
        **_RECALL,
        help="promise to catch a share R of a label's rows",
    )
    add("--json", **SWITCH, help="print the report as JSON")
    add("--html", **FILE, help="also write the report as a page")
    add("--overwrite", **SWITCH, help="replace a file that is no earlier one of its kind")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add(
        "--adapter-path",
        type=path,
        metavar="FOLDER",
        help="a LoRA adapter trained with mlx-lm or PEFT",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="the precision to run in")
    add("--chat-template", type=filled, metavar="FILE|JINJA", help="replace the model's template")
    add("--end-token", action="append", metavar="NAME|ID", help="also stop here; may be repeated")
    add("--context-length", **ruled(options.at_least(2)), help="the most tokens the model sees")
    add("--reasoning-markers", **_MARKERS, help="for reasoning that the template does not show")
    add("--tool-format", **NAME, help="plain, hermes or smollm, in place of the one that is found")
    add("--vision", **_VISION, help="load it to read pictures, with any settings for its processor")
    add("--draft-model", **NAME, help="a smaller model of the same family, to guess ahead")
    add(
        "--draft-tokens",
        **ruled(options.at_least(0)),
        help="guesses a pass (default: as many as pay)",
    )
    add("--kv-bits", type=int, choices=(8, 4), help="quantise the KV cache; it changes the numbers")
    add("--trust-remote-code", **SWITCH, help="run the Python code that comes with the model")


def ruled(rule: Rule) -> dict[str, Any]:
    def convert(text: str) -> object:
        with contextlib.suppress(ValueError):
            if rule.is_legal(value := rule.convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule.expected}, not {text!r}")

    return {"type": convert, "metavar": rule.placeholder}


def byte_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise argparse.ArgumentTypeError(f"must be a size such as 4GB, not {text!r}") from None


def filled(text: str) -> str:
    if not text:  # An unset shell variable must not pass for a flag that was left out.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def valid_text(text: str) -> str:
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


def path(text: str) -> Path:
    return Path(filled(text)).expanduser()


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


SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
FILE: dict[str, Any] = {"type": path, "metavar": "FILE"}
NAME: dict[str, Any] = {"type": filled, "metavar": "NAME"}
ENCODING: dict[str, Any] = {"type": _encoding, "metavar": "NAME"}
TEXT: dict[str, Any] = {"type": valid_text, "metavar": "TEXT"}
_MARKERS: dict[str, Any] = {"type": filled, "nargs": 2, "metavar": ("OPEN", "CLOSE")}
LABELS: dict[str, Any] = {"type": filled, "action": "append", "metavar": "[QUESTION=]COLUMN"}
_RECALL: dict[str, Any] = {"type": _recall, "action": "append", "metavar": "[QUESTION=]LABEL=R"}
INPUT: dict[str, Any] = FILE | {"help": "JSON Lines, JSON, CSV, TSV, plain lines, xlsx or Parquet"}
QUESTIONS: dict[str, Any] = FILE | {"help": "the questions by name, in JSON or YAML"}
WORDING: dict[str, Any] = FILE | {"help": "replace words of the prompt, in JSON or YAML"}
CALIBRATION: dict[str, Any] = FILE | {
    "help": "accept only what is safe, by what evaluate has saved"
}
SOURCE_COLUMN: dict[str, Any] = NAME | {"help": "the column that values are taken from"}
SYSTEM: dict[str, Any] = TEXT | {"help": "a system message before the prompt"}
_VISION: dict[str, Any] = {"type": _json_object, "nargs": "?", "const": {}, "metavar": "JSON"}
COUNT = ruled(options.at_least(1))
_FRACTION = Rule("above 0 and below 1", lambda share: 0 < share < 1, float, "X")
PORT = ruled(Rule("a port number", lambda port: 0 <= port <= 65535, int, "PORT"))
# Options whose value is built up from several uses of the flag.
_REPEATED = {"stop_at": TEXT, "logit_bias": {"type": _bias, "metavar": "ID=BIAS"}}

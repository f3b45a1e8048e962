"""Flags that would have no effect beside the others are refused, never ignored."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..options import PENALTIES
from . import extraction_flags, label_flags
from .errors import UsageError, flag

_Need = tuple[tuple[str, ...], tuple[str, ...]]
_Pair = tuple[str, str]

_OUR_PAGE = re.compile(rb"<!doctype html>.*<title>outlines_mlx</title>", re.DOTALL)
_THINKING = ("thinking", "thinking_budget")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_CONSTRAINTS = ("regex", "schema", "grammar", "quote")
_FOR_FILES = (
    *("output", "column", "template", "input_format", "sheet"),
    *("retry_failed", "label_column", "prompt_column", "image_column", "source_column", "spans"),
)
_WRITTEN = ("output", "html", "save")
# A decider holds these itself.
_OF_A_DECIDER = ("wording", "system", "chat", "template_kwargs", "calibration", "show_prompt")
_OF_AN_EXTRACTOR = (*_OF_A_DECIDER[:-1], "instructions", "examples", "day_first", "window")
_EXCLUSIVE = [
    *[("html", "input"), ("prompt", "prompt_column"), ("retry_failed", "overwrite")],
    *[("source", "source_column"), ("image", "image_column")],
    *[("show_prompt", "html"), ("show_prompt", "json")],
    *[("calibration", other) for other in ("top", "min_probability")],
    *[("decider", other) for other in _OF_A_DECIDER],
]

# By command: flags that need at least one of some others.
_NEEDS: dict[str, list[_Need]] = {
    "choice": [((*_SAMPLING, *PENALTIES, "logit_bias"), _THINKING), (("seed",), _SAMPLING)],
    "generate": [
        (("rank_fields", "extra_keys", "whitespace_pattern", "calibration", "spans"), ("schema",)),
        (("source", "source_column"), ("schema", "quote")),
        (("seed",), (*_SAMPLING, "calibration")),
        (("retries", "on_limit", "fast_forward"), _CONSTRAINTS),
    ],
    "score": [
        (
            ("system", "chat", "template_kwargs", "image", "image_column"),
            ("prompt", "prompt_column"),
        ),
        (("source", "source_column"), ("schema",)),
    ],
}


def check(args: argparse.Namespace) -> None:
    given = {name for name, value in vars(args).items() if value is not None}
    if args.command == "check":
        return
    if args.command == "label":
        label_flags.check(args, given)
    if args.command in ("fit", "label", "evaluate"):
        _check_learning(args, given)
    elif args.command == "extract":
        _check_extracting(args, given)
    elif args.command != "serve":
        _check_running(args, given)
    elif args.api_key == "":
        raise UsageError("--api-key is empty; leave it out to serve without a key")


def _check_running(args: argparse.Namespace, given: set[str]) -> None:
    if args.command == "run" and not (args.output and args.output.suffix.lower() != ".csv"):
        raise UsageError("run needs --input, and an --output that ends in .jsonl")
    needs = [(_FOR_FILES, ("input",)), (("overwrite",), ("input", "html"))]
    needs += _NEEDS.get(args.command, [])
    needs += [] if args.show_prompt else [(("input",), ("output",))]
    _check_pairs(given, needs, _EXCLUSIVE)
    if {"text", "input"} <= given:
        raise UsageError("give a text or --input, not both; --template puts words around each row")
    if args.encoding and args.text not in (None, "-"):
        raise UsageError("--encoding is for --input and standard input")
    if {"image", "input"} <= given:
        raise UsageError("--image is for one prompt; for a file, name the --image-column")
    if args.chat is False and (
        idle := given & {"system", "template_kwargs", "image", "image_column"}
    ):
        raise UsageError(f"{flag(min(idle))} cannot be used with --no-chat")
    if getattr(args, "prior", None) == "batch" and not args.input:
        raise UsageError("--prior batch needs --input; for one prompt, name a saved prior")
    _check_results(args)


def _check_extracting(args: argparse.Namespace, given: set[str]) -> None:
    if args.files and args.input:
        raise UsageError("name files or --input, not both")
    if folder := next(filter(Path.is_dir, args.files), None):
        raise UsageError(f"{folder} is a folder; pass it as --input, with an --output")
    if args.output and not (args.input or args.files):
        raise UsageError("--output needs files or --input")
    needs: list[_Need] = [
        (("column", "template", "input_format", "sheet", "file_column"), ("input",))
    ]
    needs += [(("retry_failed",), ("output",)), (("overwrite",), ("output", "html"))]
    needs += [] if args.show_prompt else [(("input",), ("output",))]
    exclusive = [pair for pair in _EXCLUSIVE if pair != ("html", "input")]
    _check_pairs(given, needs, exclusive + [("extractor", it) for it in _OF_AN_EXTRACTOR])
    _check_documents(given)
    if args.html and args.output:
        if args.output.suffix.lower() == ".csv":
            raise UsageError("a .csv output keeps too little for --html; use .jsonl")
        if args.html.resolve() == args.output.resolve():
            raise UsageError(f"cannot write both the page and the rest to {args.html}")
        _check_writable(args.html, args)
    _check_results(args)


def _check_documents(given: set[str]) -> None:
    if "image_column" in given:
        raise UsageError("a picture is a document too, so name its column with --file-column")
    _check_pairs(given, [], [("file_column", "column"), ("file_column", "template")])


def _check_pairs(given: set[str], needs: Sequence[_Need], exclusive: Sequence[_Pair]) -> None:
    for names, needed in needs:
        if (idle := given.intersection(names)) and given.isdisjoint(needed):
            raise UsageError(f"{flag(min(idle))} needs {' or '.join(map(flag, needed))}")
    for first, second in exclusive:
        if {first, second} <= given:
            raise UsageError(f"{flag(first)} cannot be used with {flag(second)}")


def _check_learning(args: argparse.Namespace, given: set[str]) -> None:
    _check_pairs(given, [(extraction_flags.OWN, ("schema",))], [("encoder", "schema")])
    if "schema" in given:
        _check_documents(given)
    if args.command == "evaluate":
        calibrating = given & {"save", "max_error", "min_recall"}
        if "confidence" in given and not calibrating:
            raise UsageError("--confidence needs --max-error or --save")
        ways = sorted(given & {"calibration", "min_probability"}) + sorted(calibrating)[:1]
        if len(ways) > 1:
            raise UsageError(f"{flag(ways[0])} cannot be used with {flag(ways[1])}")
    saved = args.save if args.command == "evaluate" else args.output
    if saved and args.html and saved.resolve() == args.html.resolve():
        raise UsageError(f"cannot write both the page and the rest to {saved}")
    for target in filter(None, [saved, args.html]):
        _check_writable(target, args)


def _check_results(args: argparse.Namespace) -> None:
    suffix = args.output.suffix.lower() if args.output else None
    if suffix not in (None, ".jsonl", ".ndjson", ".csv"):
        raise UsageError(f"--output must end in .jsonl or .csv, not {args.output.name!r}")
    if getattr(args, "spans", None) and suffix != ".csv":
        raise UsageError("--spans is for a .csv output; JSON Lines results always have them")
    top_logprobs = getattr(args, "top_logprobs", None)
    if top_logprobs and suffix == ".csv":
        raise UsageError("a .csv output has no place for --top-logprobs; use .jsonl")
    if top_logprobs and args.command == "choice" and not (args.json or args.output):
        raise UsageError("a table of choices has no place for --top-logprobs; add --json")

    if target := args.output or args.html:
        _check_writable(target, args)


def _check_writable(target: Path, args: argparse.Namespace) -> None:
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {target}: there is no folder {target.parent}")
    if target.is_dir():
        raise UsageError(f"cannot write {target}: it is a folder")
    for name, source in vars(args).items():
        may_be_file = isinstance(source, Path) or name in ("prior", "chat_template")
        is_read = may_be_file and name not in _WRITTEN and source and os.path.exists(source)
        if is_read and target.exists() and target.samefile(source):
            what = "the results" if name == "results" else f"the file given to {flag(name)}"
            raise UsageError(f"cannot write {target}: it is {what}")
    for file in getattr(args, "files", ()):
        if target.exists() and file.exists() and target.samefile(file):
            raise UsageError(f"cannot write {target}: it is one of the documents")
    if target == args.html and not args.overwrite and _is_foreign_to_html(target):
        raise UsageError(f"{target} exists and is no page of ours; to replace it, pass --overwrite")


def _is_foreign_to_html(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return bool(head) and not _OUR_PAGE.match(head)

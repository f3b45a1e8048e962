"""The flags of `label`."""

import argparse

from .. import options
from . import flags
from .errors import UsageError, flag

BATCH_SIZE, MAX_LABELS = 100, 2000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, **flags.INPUT)
    add("--questions", required=True, **flags.QUESTIONS)
    add("--output", required=True, **flags.FILE, help="where to save the decider")
    add_encoder(parser)
    add("--seed", type=int, metavar="N", help="of the random sample (default: 0)")
    flags.add_promise_and_report(parser)
    add("--wording", **flags.WORDING)
    add("--system", **flags.SYSTEM)

    add = parser.add_argument_group("in a spreadsheet, and not on this terminal").add_argument
    add("--export", **flags.FILE, help="write the next batch to this .csv file")
    add("--batch-size", **flags.COUNT, help=f"of so many rows (default: {BATCH_SIZE})")
    add("--import", **flags.FILE, help="first take the answers in this file")
    add("--import-encoding", **flags.ENCODING, help="if it was not saved as UTF-8")

    add = parser.add_argument_group("by a model, and not by a person").add_argument
    add("--teacher", type=flags.filled, metavar="MODEL", help="a Hub name or a folder")
    add("--max-labels", **flags.COUNT, help=f"ask it about at most N rows (default: {MAX_LABELS})")
    flags.add_columns(parser.add_argument_group("reading the rows").add_argument)
    flags.add_options(parser, options.PromptOptions)


def add_encoder(parser: argparse.ArgumentParser) -> None:
    about = "a sentence encoder that heads may read, such as sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--encoder", type=flags.filled, metavar="MODEL", help=about)


def check(args: argparse.Namespace, given: set[str]) -> None:
    needs = {"batch_size": "export", "import_encoding": "import", "max_labels": "teacher"}
    for name, needed in needs.items():
        if name in given and needed not in given:
            raise UsageError(f"{flag(name)} needs {flag(needed)}")
    if args.teacher and (other := given & {"export", "import"}):
        raise UsageError(f"--teacher cannot be used with {flag(min(other))}")
    if args.image_column:
        raise UsageError("label takes no pictures; label a random sample of them, and use fit")
    if args.export and args.export.suffix.lower() != ".csv":
        raise UsageError(f"--export must end in .csv, not {args.export.name!r}")
    for name in ("input", "output", "html"):
        if args.export and (other := vars(args)[name]) and other.resolve() == args.export.resolve():
            raise UsageError(f"cannot export to {other}: it is the file given to {flag(name)}")
    if args.export and not args.export.parent.is_dir():
        raise UsageError(f"cannot write {args.export}: there is no folder {args.export.parent}")

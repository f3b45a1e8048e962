"""The flags of `extract`, which `fit` shares when it is given a schema."""

import argparse

from .. import options
from . import flags

# Those that only extraction has.
OWN = ("instructions", "examples", "day_first", "window", "file_column", "skip_scans")


def add_extract(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE... | --input FOLDER|TABLE] [--output FILE] [options]"
    add = parser.add_argument
    add("files", nargs="*", **flags.FILE, help="text, PDFs or pictures (default: standard input)")
    add("--json", **flags.SWITCH, help="print each result, or a job's summary, as JSON")
    add("--show-prompt", **flags.SWITCH, help="print what the model is fed, and do not run it")
    add("--html", **flags.FILE, help="also write a page with each record beside its document")
    group = parser.add_argument_group("the record")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--schema", **flags.FILE, help="its JSON Schema; the model is shown the descriptions")
    add("--extractor", **flags.FILE, help="extract with what fit has saved")
    group.add_argument("--calibration", **flags.CALIBRATION)
    group.add_argument("--wording", **flags.WORDING)
    group.add_argument("--system", **flags.SYSTEM)
    add_own(parser)
    flags.add_options(parser, options.PromptOptions)
    flags.add_files(parser)
    parser.set_defaults(text=None, image=None)


def add_own(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("documents").add_argument
    add("--instructions", **flags.TEXT, help="what the model is told beside the schema")
    add("--examples", **flags.FILE, help="a table of examples, with the columns text and record")
    add("--day-first", action=argparse.BooleanOptionalAction, help="whether 3/4 is 3 April")
    add("--window", **flags.COUNT, help="the tokens of a document that are read at once")
    add("--file-column", **flags.NAME, help="the column with the path of each row's document")
    add("--skip-scans", **flags.SWITCH, help="leave out the scanned pages of a PDF that has text")

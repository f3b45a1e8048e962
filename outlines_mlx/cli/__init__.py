"""The `outlines-mlx` command. Nothing here imports MLX until the arguments have been checked.

`commands` turns flags into a task, `single` and `jobs` run it on one prompt or a whole file,
`learning` fits and evaluates on labelled rows, and `readers` turns users' files into data.
"""

import argparse
import os
import signal
from collections.abc import Sequence

from . import arguments, check, serve
from .console import guarded_streams, say
from .errors import Status, Stopped, UsageError, describe


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        with guarded_streams():
            return _run(arguments.parse(argv))
    except BrokenPipeError:  # The reader left, as `head` does.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        say(describe(stop))
        return 128 + (signal.SIGTERM if isinstance(stop, Stopped) else signal.SIGINT)
    except Exception as error:
        if os.environ.get("OUTLINES_MLX_TRACEBACK"):
            raise
        say(f"error: {describe(error)}")
        return Status.USAGE if isinstance(error, UsageError) else Status.ERROR


def _run(args: argparse.Namespace) -> Status:
    if args.command == "serve":
        return serve.run(args)
    if args.command == "check":
        return check.run(args)
    if args.command == "extract":
        from . import extracting

        return extracting.run(args)
    if args.command == "fit" and args.schema:
        from .learning import fit_extractor

        return fit_extractor.run(args)
    if args.command == "label":
        from .learning import label

        return label.run(args)
    if args.command in ("fit", "evaluate"):
        from .learning import evaluate, fit

        return fit.run(args) if args.command == "fit" else evaluate.run(args)
    from . import single
    from .commands import COMMANDS
    from .jobs import job

    command = COMMANDS[args.command](args)
    if args.show_prompt:
        return single.show_prompt(command, args)
    return job.run(command, args) if args.input else single.run(command, args)

"""The `outlines-mlx` command. Nothing here imports MLX until the arguments have been checked."""

import argparse
import os
import signal
from collections.abc import Sequence

from . import arguments, models, streams
from .failures import Status, Stopped, UsageError, describe, say


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        with streams.guarded():
            return _run(arguments.parse(argv))
    except BrokenPipeError:  # The reader left, as `head` does.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        say(describe(stop))
        return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
    except Exception as error:
        if os.environ.get("OUTLINES_MLX_TRACEBACK"):
            raise
        say(f"error: {describe(error)}")
        return Status.USAGE if isinstance(error, UsageError) else Status.ERROR


def _run(args: argparse.Namespace) -> int:
    if args.command == "serve":
        return _serve(args)
    from . import job, single, tasks

    task = tasks.from_arguments(args)
    return job.run(task, args) if args.input else single.run(task, args)


def _serve(args: argparse.Namespace) -> int:
    from ..server import serve  # First: a missing extra should not wait for the weights.

    serve(models.load(args), host=args.host, port=args.port, api_key=args.api_key, name=args.model)
    return Status.OK

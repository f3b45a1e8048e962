"""`outlines-mlx serve`: its flags, and starting the server."""

import argparse
from typing import Any

from ..options import OPTIONS
from . import flags, models
from .errors import Status, flag

_DEFAULTS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", **flags.PORT, default=8080, help="the port to listen on (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this bearer token")
    add(
        "--allowed-origin",
        action="append",
        metavar="URL",
        help="let the web pages of this origin use the server; may be repeated",
    )
    add("--max-batch-size", **flags.COUNT, help="the most rows in a pass (default: by the device)")
    size: dict[str, Any] = {"type": flags.byte_size, "metavar": "SIZE"}
    add("--prefix-cache-bytes", **size, help="memory for recent prompts, such as 4GB; 0 for none")
    add("--batch-bytes", **size, help="memory for the KV caches of running requests")
    add("--rank-fields", action=argparse.BooleanOptionalAction, help=OPTIONS["rank_fields"].help)
    add("--decider", **flags.FILE, help="answer its questions with what fit has saved")
    add("--extractor", **flags.FILE, help="answer /v1/extract with what fit has saved")
    add("--calibration", **flags.FILE, help="say which answers it accepts")
    add = parser.add_argument_group("defaults, for requests that set none").add_argument
    for name in _DEFAULTS:
        add(flag(name), **flags.ruled(OPTIONS[name].rule), help=OPTIONS[name].help)


def run(args: argparse.Namespace) -> Status:
    from ..calibration import load_calibration
    from ..server import serve  # First: a missing extra should not wait for the weights.
    from ..server.access import checked_origins

    settings: dict[str, Any] = {
        "allowed_origins": checked_origins(args.allowed_origin or ()),
        "defaults": {name: it for name in _DEFAULTS if (it := getattr(args, name)) is not None},
    }
    calibration = args.calibration and load_calibration(args.calibration)
    rank_fields = args.rank_fields
    if rank_fields is None:
        rank_fields = not calibration or calibration._options.get("rank_fields", True)
    model = models.load(args)
    if args.max_batch_size:
        model.max_batch_size = args.max_batch_size
    if args.prefix_cache_bytes is not None:
        model.prefix_cache.max_bytes = args.prefix_cache_bytes
    if args.batch_bytes is not None:
        model.batch_bytes = args.batch_bytes
    if args.extractor:
        settings["extractor"] = model.load_extractor(args.extractor)
    serve(
        model,
        host=args.host,
        port=args.port,
        api_key=args.api_key,
        name=args.model,
        rank_fields=rank_fields,
        decider=args.decider and model.load_decider(args.decider),
        calibration=calibration,
        **{name: it for name, it in settings.items() if it},
    )
    return Status.OK

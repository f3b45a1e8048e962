"""Loading the model that the flags describe, and telling one model from another."""

from __future__ import annotations

import argparse
import hashlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import CommandError
from .readers.text import read_text

if TYPE_CHECKING:
    from ..model import Model

CONFIG_FILES = ("*config.json", "tokenizer*", "chat_template*")


def load(args: argparse.Namespace) -> Model:
    template = chat_template(args)
    if args.adapter_path and not args.adapter_path.is_dir():
        raise CommandError(f"--adapter-path: there is no folder {args.adapter_path}")
    from huggingface_hub.utils import disable_progress_bars

    from .. import loading

    if not sys.stderr.isatty() or _is_downloaded(args.model, args.revision):
        disable_progress_bars()
    return loading.load(
        args.model,
        dtype=args.dtype,
        adapter_path=args.adapter_path,
        revision=args.revision,
        trust_remote_code=bool(args.trust_remote_code),
        chat_template=template,
        end_tokens=[int(each) if each.isdecimal() else each for each in args.end_token or ()],
        context_length=args.context_length,
        reasoning_markers=args.reasoning_markers,
        tool_format=args.tool_format,
        vision=vision(args),
        draft_model=args.draft_model,
        draft_tokens=args.draft_tokens,
        kv_bits=args.kv_bits,
    )


def vision(args: argparse.Namespace) -> bool | dict[str, object]:
    """A picture implies --vision."""
    flags = (vars(args).get(name) for name in ("vision", "image", "image_column"))
    return args.vision or any(each is not None for each in flags)


def chat_template(args: argparse.Namespace) -> str | None:
    given = args.chat_template
    if given is None or "{{" in given or "{%" in given:
        return given
    return read_text(Path(given).expanduser())


def _is_downloaded(name: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # Not the name of a repository, so there is nothing to download.
        return True
    return isinstance(config, str) and any(Path(config).parent.glob("model*.safetensors"))


def configs(model: Model, args: argparse.Namespace) -> dict[str, str | None]:
    """Digests of the small files. A task's settings know the model by its weights alone."""
    return {
        "model config": folder_digest(Path(model.mlx_tokenizer.name_or_path), *CONFIG_FILES),
        "adapter config": folder_digest(args.adapter_path, "adapter_config.json"),
    }


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digest(folder: Path | None, *patterns: str) -> str | None:
    if folder is None:
        return None
    files = sorted({file for pattern in patterns for file in folder.glob(pattern)})
    digests = "".join(digest(file) for file in files if file.is_file())
    return hashlib.sha256(digests.encode()).hexdigest()

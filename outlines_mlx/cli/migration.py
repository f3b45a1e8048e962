"""Jobs, priors and calibrations of version 1, in today's terms.

Version 1 recorded flags as they were typed, and knew a model by the digest of all its files.
"""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..options import DEFAULT_THINKING_BUDGET, OPTIONS, PENALTIES, Options
from ..origins import Settings
from ..results.decision import digest
from . import models
from .errors import flag

if TYPE_CHECKING:
    from .commands import Command

_TRUNCATION = ("top_k", "top_p", "min_p")
_FILES = ("model", "adapter_path")
_CALIBRATED = (
    *("template_kwargs", "thinking", "by", "end", "prior", "no_chat"),
    *("schema", "rank_fields", "extra_keys", "whitespace_pattern"),
    *("temperature", *_TRUNCATION, "logit_bias", *PENALTIES),
)


def file_digests(command: Command) -> dict[str, str | None]:
    checkpoint = Path(command.model.mlx_tokenizer.name_or_path)
    adapter = ("adapters.safetensors", "adapter_model.safetensors", "adapter_config.json")
    return {
        "model": models.folder_digest(checkpoint, "model*.safetensors", *models.CONFIG_FILES),
        "adapter_path": models.folder_digest(command.args.adapter_path, *adapter),
    }


# Jobs


def job_settings(stored: Mapping[str, Any]) -> Settings:
    """As far as they are known without the model. Fields were ranked only on request."""
    options = {name: value for name, value in stored.items() if name in OPTIONS}
    options["logit_bias"] = {int(at): it for at, it in options.get("logit_bias", {}).items()}
    if stored["command"] == "generate" and stored["schema"] is not None:
        options.setdefault("rank_fields", False)
    others = {name: value for name, value in stored.items() if name not in OPTIONS}
    unstated = {"chats": False, "pictures": {}, "vision": False}
    return unstated | others | Options.parse(options, Options).changed()


def task_settings(stored: Settings, command: Command) -> Settings:
    """`job_settings` with the task's own form of each setting that is still the same."""
    now, files = command.settings, file_digests(command)
    same = ["task", "chat template"]
    if stored["model"] == files["model"]:
        same += ["model", "model config"]
    if stored["adapter_path"] == files["adapter_path"]:
        same += ["adapter", "adapter config"]
    if stored.get("regex") and stored["regex"] == command.args.regex:
        same += ["regex", "choice"]
    if "template_kwargs" in stored and "thinking" not in stored:  # They may switch it on.
        same.append("thinking")
    if "decider" in stored:  # Its file holds the rest, and is known by its digest.
        same += command.task.settings.keys() - {"model", "adapter", "decider"}
    questions = getattr(command, "questions", {})
    if stored.get("questions") == {name: repr(it) for name, it in questions.items()}:
        same.append("questions")
    return stored | {"adapter_path": None} | {name: now.get(name) for name in same}


def missing_columns(stored_header: bytes, header: bytes) -> int:
    """How many columns a CSV output lacks. New ones come last, after `error`."""
    shared = stored_header.removesuffix(b"\r\n") + b","
    if not (b",error," in shared and header.startswith(shared)):
        return 0
    return len(next(csv.reader([header.removeprefix(shared).decode()])))


def padded(rows: Iterable[bytes], columns: int) -> Iterator[bytes]:
    return (row.rstrip(b"\r\n") + b"," * columns + b"\r\n" for row in rows)


# Priors


def prior_made_with(command: Command) -> Settings:
    """What a prior would say if it had been estimated by `command`."""
    is_chat = command.options.get("chat", command.model.has_chat_template)
    scale = {"by": command.options.get("by", "sum"), "end": command.options.get("end", is_chat)}
    return scale | file_digests(command)


# Calibrations, and results that were stored without their settings


def calibration_flags(settings: Mapping[str, Any], stored: Mapping[str, object]) -> dict[str, str]:
    """The digest of each flag under `settings`. Of its spellings, the `stored` one if any is."""
    flags = {}
    for name in _CALIBRATED + _FILES if "adapter_path" in settings else _CALIBRATED:
        digests, then = list(map(digest, _spellings(name, settings))), stored.get(flag(name))
        flags[flag(name)] = next((each for each in digests if each == then), digests[0])
    return flags


def flags_of_results(settings: Mapping[str, Any], origin: Mapping[str, object]) -> Settings:
    """For results whose origin names only the model, or not even that."""
    flags: Settings = calibration_flags(settings, {})
    if origin:  # Hashing the weights would add nothing.
        return {name: it for name, it in flags.items() if name not in map(flag, _FILES)}
    if "adapter_path" in settings:
        return flags
    return flags | {name: settings[name] for name in ("model", "adapter")}


def _spellings(name: str, settings: Mapping[str, Any]) -> list[object]:
    value = settings.get(name)
    if name == "no_chat":
        return [settings.get("chat") is False]
    if name == "rank_fields":
        return [True] if settings.get("schema") is not None and value is None else [None, False]
    if name == "temperature" and settings.keys() & _TRUNCATION:
        return [value, None] if value == 1 else [value or 0.0]
    if name == "thinking" and value == DEFAULT_THINKING_BUDGET:
        return [value, True]
    return [value, OPTIONS[name].default] if value is None and name in OPTIONS else [value]

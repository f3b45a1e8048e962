"""The job file, which lies beside an output and records what made it."""

import json
from pathlib import Path
from typing import Any

from ...files import write_text
from .. import migration
from ..errors import CommandError
from ..readers.small_files import read_json

VERSION = 2


def path_of(output: Path, kind: str = "job") -> Path:
    return output.with_name(f"{output.name}.{kind}.json")


def read(path: Path) -> dict[str, Any]:
    """With the settings of today. `version` stays as it was stored, as the output has it too."""
    try:
        job = read_json(path)
        if (version := job["version"]) in (1, VERSION):
            settings = {**job["settings"]}
            return job | {
                "settings": migration.job_settings(settings) if version == 1 else settings
            }
    except (CommandError, KeyError, TypeError, ValueError, AttributeError):
        raise CommandError(f"{path} is damaged") from None
    raise CommandError(f"{path} has version {version!r}, and this release reads up to {VERSION}")


def write(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=2) + "\n")

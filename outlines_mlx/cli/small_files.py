"""Files that are read or written whole: schemas, priors and a job's record."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .decoding import read_text
from .failures import CommandError


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, **hooks: Any) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if (key := repeated([key for key, _ in pairs])) is not None:
            raise CommandError(f"{path}: the key {key!r} appears twice in one object")
        return dict(pairs)

    if not text.strip():
        raise CommandError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=without_repeats, **hooks)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise CommandError(f"{where}: {json_problem(error)}") from None


def json_problem(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    place = repr(found) if found else "the end"
    return f"not valid JSON: {error.msg.removesuffix(' at').lower()} at {place}"


def write_json(path: Path, value: Any) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or the new."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(value, ensure_ascii=False, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read_schema(path: Path) -> dict[str, Any]:
    schema = read_json(path)
    if not isinstance(schema, dict):
        raise CommandError(f"{path}: a JSON Schema is an object, not {json.dumps(schema):.40}")
    return schema


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def repeated(texts: list[str]) -> str | None:
    return next((text for text, count in Counter(texts).items() if count > 1), None)

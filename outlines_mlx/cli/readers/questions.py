"""Files of questions, and of their wording, in JSON or YAML."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from ...origins import LAYOUT_FIELDS
from ...questions import Choice, Predicate, Question, Score, Tags, Wording, check_questions
from ..errors import CommandError
from .small_files import read_json, repeated
from .text import read_text

# Each type with its class, and the key of its options.
_TYPES: dict[str, tuple[Any, str]] = {
    "choice": (Choice, "options"),
    "score": (Score, "levels"),
    "tags": (Tags, "tags"),
    "predicate": (Predicate, "descriptions"),
}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def read_questions(path: Path) -> dict[str, Question]:
    entries = _read(path)
    if not isinstance(entries, dict) or not entries:
        raise CommandError(
            f'{path}: expected questions by name, like {{"urgent": "Is it urgent?"}}'
        )
    questions = {}
    for name, entry in entries.items():
        try:
            questions[name] = _question(entry)
        except ValueError as error:
            line = f", line {entries.lines[name]}" if isinstance(entries, _Mapping) else ""
            raise CommandError(f"{path}{line}, question {name!r}: {error}") from None
    try:
        return check_questions(questions)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None


def read_wording(path: Path, defaults: Mapping[str, Any] = {}) -> Wording:
    try:
        if not isinstance(texts := _read(path), dict):
            raise ValueError('expected texts by name, like {"answer": "Answer:"}')
        _check_keys(texts, [field.name for field in dataclasses.fields(Wording)])
        switches = texts.keys() & {"content_free_prior", *LAYOUT_FIELDS}
        return Wording(**{**defaults, **texts, **{it: _truth(texts[it]) for it in switches}})
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None


def _question(entry: object) -> Question:
    if isinstance(entry, str):
        return Predicate(entry)
    if not isinstance(entry, dict):
        raise ValueError(
            f"expected its text, or keys such as question and options, not {entry!r:.60}"
        )
    implied = next((kind for kind, (_, key) in _TYPES.items() if key in entry), "predicate")
    if (kind := str(entry.get("type", implied)).lower()) not in _TYPES:
        raise ValueError(f"the type must be one of {', '.join(_TYPES)}, not {entry['type']!r:.60}")
    make, key = _TYPES[kind]
    key = "options" if "options" in entry and key not in entry and kind != "predicate" else key
    _check_keys(entry, ["type", "question", key, "examples"])
    for needed in ["question"] if kind == "predicate" else ["question", key]:
        if needed not in entry:
            raise ValueError(f"the key {needed!r} is missing")

    options, examples = entry.get(key), entry.get("examples") or []
    if not isinstance(examples, list):
        raise ValueError("examples must be a list, each with an input and a value")
    for each in examples:
        if isinstance(each, dict) and each.keys() != {"input", "value"}:
            raise ValueError(f"an example has the keys input and value, not {', '.join(each)}")
    pairs = [(it["input"], it["value"]) if isinstance(it, dict) else it for it in examples]
    if kind == "predicate":
        pairs = [
            (it[0], _truth(it[1])) if isinstance(it, list | tuple) and len(it) == 2 else it
            for it in pairs
        ]
        options = (
            {_truth(k): it for k, it in options.items()} if isinstance(options, dict) else options
        )
    return make(entry["question"], options, examples=pairs)


def _truth(value: object) -> object:
    return _TRUTHS.get(str(value).lower(), value)


def _check_keys(entry: dict[str, Any], known: Collection[str]) -> None:
    for key in entry:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {hint}")


class _Mapping(dict[str, Any]):
    lines: dict[str, int]


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that options such as `no`, `007` and `1.10` are kept as typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = _Mapping(super().construct_mapping(node, deep))  # type: ignore[arg-type]
        mapping.lines = {key.value: key.start_mark.line + 1 for key, _ in node.value}
        if (twice := repeated(key.value for key, _ in node.value)) is not None:
            mark = [key.start_mark for key, _ in node.value if key.value == twice][1]
            raise yaml.MarkedYAMLError(
                problem=f"the key {twice!r} appears twice", problem_mark=mark
            )
        return mapping

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("~", "null")
        return "" if is_null else super().construct_scalar(node)


def _read(path: Path) -> object:
    if path.suffix.lower() == ".json":
        return read_json(path)
    try:
        return yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = "; a text that holds ': ' needs quotes" if "mapping values" in str(error) else ""
        raise CommandError(f"{path}{place}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise CommandError(f"{path}: not valid YAML: {error}") from None

"""The prompt: what all documents share, a window of one, and then a question for each field."""

import dataclasses
import json
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from ...chat.control import check_text
from ...chat.prompts import Prompt, PromptEncoder
from ...documents import Document
from ...errors import ContextLengthError
from ...options import Options
from ...questions import Wording
from ..decide.branches import Frame
from .shapes import Keys, Leaf, List, Record, RecordType, Shape, slots
from .wrapping import unwrapped

Examples = Iterable[tuple[str, Any]]

# Small models overlook more in longer windows, and attention costs more.
DEFAULT_WINDOW = 2048
_LEAST_WINDOW = 16
_OVERLAP = 0.1
_MOST_LABELS_LISTED = 100
_KINDS = {
    "free": "in your own words",
    "number": "a number",
    "integer": "a whole number",
    "date": "a date",
    "time": "a time",
    "date-time": "a date and time",
}


@dataclasses.dataclass(frozen=True)
class ExtractionWording:
    """The words around a document. The reply begins as JSON does, with the field's key.

    The user's message is `instructions`, any `example`s, the `document` and one field's `question`.
    `{fields}` lists all fields with their types and descriptions, and `{field}` the one asked for.
    """

    system: str = ""
    instructions: str = "{instructions}"
    example: str = "Document:\n{text}\n\nJSON: {record}\n\n"
    document: str = "Document:\n{text}"
    question: str = (
        "\n\nIn this document, what is {field}? Reply in JSON. "
        "Copy the value as it is written, or use null if it is not there."
    )

    def __post_init__(self) -> None:
        for name, (needed, optional) in _PLACEHOLDERS.items():
            if not isinstance(text := getattr(self, name), str):
                raise ValueError(f"the wording's {name} must be text, not {text!r:.60}")
            has = {it for _, it, _, _ in string.Formatter().parse(text) if it is not None}
            if missing := needed - has:
                raise ValueError(f"the wording's {name} needs the placeholder {{{min(missing)}}}")
            if unknown := has - needed - optional:
                raise ValueError(f"the wording's {name} has no placeholder {{{min(unknown)}}}")


# Those that a text must have, and those that it may.
_PLACEHOLDERS: dict[str, tuple[set[str], set[str]]] = {
    "system": (set(), set()),
    "instructions": ({"instructions"}, {"fields"}),
    "example": ({"text", "record"}, set()),
    "document": ({"text"}, set()),
    "question": (set(), {"field", "fields"}),
}


class Window(NamedTuple):
    start: int
    end: int
    tokens: list[int]  # With all that comes before it in the prompt.


class Source(NamedTuple):
    document: Document
    windows: list[Window]


class Prompts:
    def __init__(
        self,
        encoder: PromptEncoder,
        options: Options,
        record_type: RecordType,
        wording: ExtractionWording,
        instructions: str,
        examples: list[tuple[str, Any]],
        window: int | None,
    ) -> None:
        self.encoder, self._wording = encoder, wording
        self._frame = Frame.of(encoder, Wording(system=wording.system, answer=""), options)
        root = record_type.root
        fields = "\n".join(f"- {_described(*member)}" for member in root.members.items())
        told = "\n".join(filter(None, [root.description, instructions.strip()]))
        self._head = wording.instructions.format(instructions=told, fields=fields).strip()
        self._head += "\n\n" if self._head else ""
        for text, record in examples:
            if record_type.is_wrapped:
                record = dict.fromkeys(root.members, record)
            shown = json.dumps(record, ensure_ascii=False)
            self._head += wording.example.format(text=text.strip(), record=shown)
        encoder.check_size("the prompt", self._head + fields)
        self._questions = {
            keys: wording.question.format(fields=fields, field=_with_holders(root, keys))
            for keys, _ in slots(root)
        }
        self.stems = {
            keys: encoder.encode_markup(check_text(question).encode(), self._frame.after)
            for keys, question in self._questions.items()
        }
        self._size = self._window_size(window)

    @property
    def words(self) -> list[str]:
        """All that the model is told."""
        return [self._wording.system, self._text_around(""), *self._questions.values()]

    def opening(self, keys: Keys) -> str:
        """The reply, up to the field's value."""
        quoted = (json.dumps(key, ensure_ascii=False) for key in keys)
        return self._frame.begun + "".join(f"{{{key}: " for key in quoted)

    def windows(self, text: str) -> list[Window]:
        """They overlap. Each begins and ends at a line or a word, if there is one nearby."""
        windows, start, end = [], len(text) - len(text.lstrip()), 0
        last = len(text.rstrip())
        while end < last:
            end = start + self._fitting(text, start, last)
            if end < last:
                end = _boundary(text, end - int((end - start) * _OVERLAP), end)
            tokens = self.encoder.encode_rendered(self._text_around(text[start:end]))
            windows.append(Window(start, end, tokens))
            overlap = int((end - start) * _OVERLAP)
            start = _boundary(text, end - 2 * overlap, end - overlap)
        return windows

    def render(self, source: Source) -> dict[Keys, list[str]]:
        text, encoder = source.document.text, self.encoder
        heads = [
            encoder.show(Prompt(tokens, text=self._text_around(text[start:end])))
            for start, end, tokens in source.windows
        ]
        return {
            keys: [it + question + self._frame.after + self.opening(keys).rstrip() for it in heads]
            for keys, question in self._questions.items()
        }

    def _text_around(self, text: str) -> str:
        message = self._head + self._wording.document.format(text=unwrapped(text).strip())
        return self._frame.before + self.encoder.control.guarded(message)

    def _window_size(self, wanted: int | None) -> int:
        if not (context := self.encoder.context_length):
            return wanted or DEFAULT_WINDOW
        used = len(self.encoder.encode_rendered(self._text_around("A")))
        used += max(map(len, self.stems.values()))
        most = (context - used) * 2 // 3  # The rest is for the reply.
        if most < (wanted or _LEAST_WINDOW):
            raise ContextLengthError(
                f"the descriptions, instructions and examples have {used:,} tokens, so the context "
                f"of {context:,} has no room for a window of {wanted or _LEAST_WINDOW:,}"
            )
        return wanted or min(DEFAULT_WINDOW, most)

    def _fitting(self, text: str, start: int, last: int) -> int:
        """How many characters from `start` on a window holds."""
        vocabulary, piece = self.encoder.vocabulary, text[start : min(last, start + 8 * self._size)]
        tokens = vocabulary.encode(piece.encode())
        return max(1, len(vocabulary.decode(tokens[: self._size]).decode(errors="ignore")))


def checked_examples(examples: Examples, record_type: RecordType) -> list[tuple[str, Any]]:
    """Each record as JSON data."""
    checked = []
    for example in examples:
        if not (isinstance(example, list | tuple) and len(example) == 2):
            raise TypeError(f"an example is a pair (text, record), not {example!r:.60}")
        if not isinstance(text := example[0], str):
            raise TypeError(f"an example begins with its text, not with {text!r:.60}")
        record, names = to_jsonable_python(example[1], by_alias=True), record_type.root.members
        if not (record_type.is_wrapped or (isinstance(record, dict) and record.keys() <= {*names})):
            raise ValueError(
                f"examples need records with no other fields than {', '.join(names)}, "
                f"not {record!r:.60}"
            )
        checked.append((text, record))
    return checked


def _boundary(text: str, first: int, last: int) -> int:
    """The latest start of a line in the range, or else of a sentence or a word, or else `last`."""
    for mark in ("\n", ". ", "。", " "):
        if (found := text.rfind(mark, first, last)) >= 0:
            return found + len(mark)
    return last


def _with_holders(root: Record, keys: Keys) -> str:
    shape: Any = root
    holders = ""
    for key in keys[:-1]:
        shape = shape.members[key]
        holders = f" of {_named(key, shape)}{holders}"
    return _described(keys[-1], shape.members[keys[-1]], holders)


def _described(key: str, shape: Shape, holders: str = "") -> str:
    return ", ".join(filter(None, [_named(key, shape) + holders, _kind(shape)]))


def _named(key: str, shape: Shape) -> str:
    """After a colon, a small model would take the description for the value."""
    while isinstance(shape, List) and not shape.description:
        shape = shape.item
    name = json.dumps(key, ensure_ascii=False)
    return f"{name} ({shape.description})" if shape.description else name


def _kind(shape: Shape) -> str:
    if isinstance(shape, List):
        return f"a list, each {item}" if (item := _kind(shape.item)) else "a list"
    if isinstance(shape, Record):
        return "with " + " and ".join(_described(*member) for member in shape.members.items())
    assert isinstance(shape, Leaf)
    if 0 < len(shape.labels) <= _MOST_LABELS_LISTED:
        return " or ".join(json.dumps(label, ensure_ascii=False) for label in shape.labels)
    return _KINDS.get(shape.kind, "")

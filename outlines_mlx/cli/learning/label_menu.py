"""One question's options on a terminal: a key for each of a few, and a search among many."""

from typing import Any

from rich.cells import cell_len
from rich.text import Text

from ...calibration.items import key_of
from ...questions import Question, label_of
from ..console import printable

_DIGITS = "1234567890"


class Menu:
    """`answer` is None until keys have given one."""

    def __init__(self, question: Question) -> None:
        self._question, self._is_tags = question, question.kind == "tags"
        self.is_search = len(question.options) > len(_DIGITS)
        keys = "yn" if question.kind == "predicate" else _DIGITS
        self._keys = {} if self.is_search else dict(zip(keys, question.options, strict=False))
        # A level that is a digit is its own key, or 1 would stand for 0.
        if not self.is_search and set(map(key_of, question.options)) <= set(_DIGITS):
            self._keys = {key_of(value): value for value in question.options}
        self._typed, self._cursor = "", -1
        self._ticked: list[Any] = []
        self.answer: Any = None

    def named(self, value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(self.named, value)) or "none"
        if self._question.kind == "predicate":
            return "yes" if value else "no"
        return printable(label_of(value))

    @property
    def help(self) -> str:
        if self.is_search:
            return "type, ↑↓ and enter" + (": tick · enter again: done" if self._is_tags else "")
        return "keys tick · enter: done" if self._is_tags else "a key answers"

    def press(self, key: str) -> None:
        found = self._found()
        if key.lower() in self._keys:
            self._choose(self._keys[key.lower()])
        elif key == "enter" and 0 <= self._cursor < len(found):
            self._choose(found[self._cursor])
        elif key == "enter" and self._is_tags and not self._typed:
            self.answer = self._ticked
        elif self.is_search and key in ("up", "down"):
            self._cursor = (self._cursor + 1 if key == "down" else max(self._cursor, 0) - 1) % max(
                len(found), 1
            )
        elif self.is_search and (key == "backspace" or (len(key) == 1 and key.isprintable())):
            self._typed = self._typed[:-1] if key == "backspace" else self._typed + key
            self._cursor = 0 if self._typed.strip() else -1

    def _choose(self, value: Any) -> None:
        if not self._is_tags:
            self.answer = value
        elif value in self._ticked:
            self._ticked.remove(value)
        else:
            self._ticked.append(value)
        self._typed, self._cursor = "", -1

    def _found(self) -> list[Any]:
        """The options that have every word typed: first by their names, the shortest first."""
        options, words = self._question.options, self._typed.casefold().split()

        def has_words(text: str) -> bool:
            return all(word in text.casefold() for word in words)

        found = [it for it in options if has_words(f"{self.named(it)} {options[it]}")]
        if words:
            found.sort(key=lambda it: (not has_words(self.named(it)), len(self.named(it))))
        return found

    def lines(self, width: int, height: int) -> list[Text]:
        if not self.is_search:
            return _in_columns(
                [self._entry(it, key) for key, it in self._keys.items()], width, height
            )
        entries = [self._entry(value) for value in self._found()]
        if 0 <= self._cursor < len(entries):
            entries[self._cursor] = Text(">", "reverse") + entries[self._cursor][1:]
        ticked = f"ticked: {self.named(self._ticked)} · " if self._ticked else ""
        prompt = Text(f"{ticked}{len(entries)} options · search: {self._typed}")
        return [*_in_columns(entries, width, height - 1, max(self._cursor, 0)), prompt]

    def _entry(self, value: Any, key: str = "") -> Text:
        box = ("[x] " if value in self._ticked else "[ ] ") if self._is_tags else ""
        about = printable(self._question.options[value])
        return Text.assemble(
            " ", (key, "bold cyan"), f" {box}{self.named(value)}", (about and f"  {about}", "dim")
        )


def _in_columns(entries: list[Text], width: int, height: int, shown: int = 0) -> list[Text]:
    """As few columns as hold them. If they do not all fit, the page that has the entry `shown`."""
    widest = max((cell_len(each.plain) for each in entries), default=0) + 1
    count = max(1, min(-(-len(entries) // height), width // min(widest or 1, 38)))
    page = entries[shown - shown % (count * height) :][: count * height]
    rows = -(-len(page) // count)
    for entry in page:
        entry.truncate(width // count - 1, overflow="ellipsis", pad=count > 1)
    return [Text(" ").join(page[row::rows]) for row in range(rows)]

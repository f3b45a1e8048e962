"""Asking a person about one row after another. Users' text only enters through `printable`."""

import contextlib
from typing import Any

from rich.text import Text

from ...fitting import Labelling
from ...results.decision import plain
from ..console import printable
from .label_keys import Terminal
from .label_menu import Menu

# The head learns again after so many rows.
_BATCH = 20
_ACTIONS = {"left": "undo", "right": "skip", "escape": "quit"}
# Where letters are not typed into a search.
_LETTERS = {"u": "undo", "s": "skip", "q": "quit"}
_SCROLLS = {"page up": -1, "page down": 1}


def ask_person(labelling: Labelling) -> None:
    terminal = Terminal()
    with terminal.taken_over(), contextlib.suppress(KeyboardInterrupt):
        _Session(labelling, terminal).run()


class _Session:
    def __init__(self, labelling: Labelling, terminal: Terminal) -> None:
        self._labelling, self._terminal = labelling, terminal
        self._questions = labelling._task.questions
        self._rows: list[int] = []

    def run(self) -> None:
        labelling = self._labelling
        while self._rows or self._learn():
            row = self._rows[0]
            action = self._answer(row)
            if action == "quit":
                return
            if action == "skip":
                labelling.skip(row)
            if action != "undo":
                self._rows.pop(0)
            elif (earlier := labelling.undo()) in labelling._pool.texts:
                self._rows.insert(0, earlier)

    def _learn(self) -> bool:
        """Whether there is another batch. It ends at a check, whose result so shows at once."""
        labelling = self._labelling
        self._terminal.show([Text("Learning from the labels...", "dim")])
        self._rows = labelling.next(min(labelling._to_next_check or _BATCH, _BATCH))
        self._rows.sort(key=lambda row: row not in labelling._ledger.begun)
        self._accuracy, self._accepted = labelling.accuracy, labelling.accepted
        self._outlook, self._answered = labelling.outlook, len(labelling._ledger.given)
        self._terminal.drop_keys()
        return bool(self._rows)

    def _answer(self, row: int) -> str:
        """Ask each question in turn, and add the answers. Returns any action that ended it."""
        labelling, names = self._labelling, list(self._questions)
        answers = dict(labelling._ledger.begun.get(row, {}))
        while len(answers) < len(names):
            name = names[len(answers)]
            action = self._ask(row, name, menu := Menu(self._questions[name]))
            if action == "undo" and answers:
                answers.popitem()
            elif action:
                return action
            else:
                answers[name] = plain(menu.answer)
            if len(answers) < len(names):
                labelling._record({"begun": row, "so far": dict(answers)})
        labelling.add({row: answers})
        return ""

    def _ask(self, row: int, name: str, menu: Menu) -> str:
        page, guess = 0, self._labelling.guess(row)
        actions = _ACTIONS if menu.is_search else _ACTIONS | _LETTERS
        scrolls = _SCROLLS if menu.is_search else _SCROLLS | {"up": -1, "down": 1}
        while menu.answer is None:
            page = self._draw(row, name, menu, guess, page)
            if (key := self._terminal.key()) in actions:
                return actions[key]
            page += scrolls.get(key, 0)
            menu.press(key)
        return ""

    def _draw(
        self, row: int, name: str, menu: Menu, guess: dict[str, Any] | None, page: int
    ) -> int:
        """Returns the page of the text that is shown."""
        console, names = self._terminal.console, list(self._questions)
        width, height = console.size
        asked = Text(printable(self._questions[name].text), "bold")
        if names[1:]:
            asked.append(f"  ({names.index(name) + 1} of {len(names)})", "not bold dim")
        if guess:
            asked.append(f"  guess: {menu.named(guess[name])}", "not bold dim")
        question = asked.wrap(console, width)[:3]
        shown = printable(self._labelling._pool.texts[row].replace("\r\n", "\n"), keep="\n\t")
        text = Text(shown).wrap(console, width)

        # The text has at least two fifths of the room, if it needs them.
        room = max(height - len(question) - 5, 4)
        options = menu.lines(width, max(room - min(len(text), 2 * room // 5), 2))
        size = max(room - len(options), 1)
        pages = -(-len(text) // size)
        page = min(max(page, 0), pages - 1)
        title = f"row {row}" + (f" · page {page + 1} of {pages} (PgUp, PgDn)" if pages > 1 else "")
        keys = "← undo · → skip · esc quit" if menu.is_search else "u undo · s skip · q quit"
        self._terminal.show(
            [
                *(Text(self._progress()), Text(f"{menu.help} · {keys}", "dim"), Text()),
                *(Text(title, "dim"), *text[page * size :][:size], Text(), *question, *options),
            ]
        )
        return page

    def _progress(self) -> str:
        labelling = self._labelling
        said = [f"{len(labelling.labels):,} labels"]
        if self._accuracy is not None:
            said.append(f"{self._accuracy:.0%} right")
        said.append(
            f"certified to accept {self._accepted:.0%}" if self._accepted else "uncertified"
        )
        if self._outlook:
            more = self._outlook.labels + self._answered - len(labelling._ledger.given)
            said.append(f"about {more:,} more for {self._outlook.accepted:.0%}")
        elif self._accepted:
            said.append("enough: more would add little")
        elif labelling._to_next_check:
            said.append(f"at least {labelling._to_next_check:,} more")
        return " · ".join(said)

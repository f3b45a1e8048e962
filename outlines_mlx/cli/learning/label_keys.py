"""A terminal that gives each key as it is pressed, and shows one screen at a time."""

import codecs
import contextlib
import os
import re
import sys
import termios
import tty
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

_KEY = re.compile(r"\x1b[\[O][0-?]*[@-~]|\x1b.|.", re.DOTALL)
_NAMES = {"A": "up", "B": "down", "C": "right", "D": "left", "5~": "page up", "6~": "page down"}
_CONTROLS = {
    **dict.fromkeys("\r\n", "enter"),
    **dict.fromkeys("\x7f\b", "backspace"),
    **dict.fromkeys("\x1b\x04", "escape"),
}


class Terminal:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("ignore")
        self._pressed: list[str] = []

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        before = termios.tcgetattr(sys.stdin)
        tty.setcbreak(sys.stdin)
        self.console.set_alt_screen(True)
        try:
            yield
        finally:
            self.console.set_alt_screen(False)
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)

    def show(self, lines: Sequence[Text]) -> None:
        with self.console:  # In one write, so that it does not flicker.
            self.console.clear()
            self.console.print(Text("\n").join(lines), no_wrap=True, overflow="ellipsis", end="")

    def key(self) -> str:
        """A character, or the name of a key."""
        while not self._pressed:
            typed = os.read(sys.stdin.fileno(), 1024) or b"\x04"
            self._pressed = _KEY.findall(self._decoder.decode(typed))
        key = self._pressed.pop(0)
        return _NAMES.get(key[2:], "unknown") if key[1:] else _CONTROLS.get(key, key)

    def drop_keys(self) -> None:
        """Those that were pressed during a wait are no answers to a row that nobody has seen."""
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self._pressed.clear()

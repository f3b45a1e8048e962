"""What the three commands have in common."""

from __future__ import annotations

import abc
import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...options import Options
from ...results import Completion, Ranking
from ..failures import CommandError, blaming_flags

if TYPE_CHECKING:
    from ...model import Model

Result = Completion | Ranking


class Item(NamedTuple):
    """A prompt, or a text to score with the prompt that it answers."""

    text: str
    prompt: str | None = None


class Task(abc.ABC):
    """Built from flags and small files, so that mistakes show before the model is loaded."""

    accepted: ClassVar[type]
    model: Model

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.options = _library_options(args, self.accepted)
        # All that decides a result. A job is resumed only if none of it has changed.
        self.settings: dict[str, Any] = {**self.options, "system": args.system}
        self.settings.pop("fast_forward", None)

    def prepare(self, model: Model) -> None:
        """Take the model, and fail now on what would fail every row."""
        self.model = model
        if (self.args.chat or self.args.system is not None) and not model.has_chat_template:
            raise CommandError(
                "the model has no chat template, which --chat and --system need; "
                "supply one with --chat-template"
            )
        if self.args.input and self.takes_prompts:  # A row must not pass for a rendered chat.
            self.options.setdefault("chat", model.has_chat_template)
        with blaming_flags(self.options):
            list(self.run([]))

    @property
    def takes_prompts(self) -> bool:
        return True

    def prompt(self, text: str | None) -> Any:
        if self.args.system is None:
            return text
        return [{"role": "system", "content": self.args.system}, {"role": "user", "content": text}]

    @abc.abstractmethod
    def run(self, items: Sequence[Item]) -> Iterator[Result | Exception]:
        """Each item's result or error, in order."""

    def finish(self, result: Any) -> Result | Exception:
        """`result` as it is to be reported."""
        return result

    def remarks(self, result: Any) -> dict[str, Any]:
        """Keys that JSON output carries beside the result."""
        return {}

    @property
    @abc.abstractmethod
    def columns(self) -> list[str]:
        """The spreadsheet columns that a result fills."""

    @abc.abstractmethod
    def cells(self, result: Any, row: Mapping[str, Any]) -> dict[str, Any]:
        """The values of `columns` for the result of an input row."""

    @abc.abstractmethod
    def amounts(self, cells: Mapping[str, Any]) -> dict[str, float]:
        """What one row adds to a job's totals. Cells that were read back from CSV are text."""

    @abc.abstractmethod
    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        """The summary of a job. A total that no row added to is 0."""


def _library_options(args: argparse.Namespace, accepted: type) -> dict[str, Any]:
    flags = vars(args) | {"prior": None}  # The flag names a file, not a prompt.
    flags["thinking"] = flags.get("thinking_budget") or flags.get("thinking")
    flags["logit_bias"] = dict(flags.get("logit_bias") or ()) or None
    given = {name: flags[name] for name in accepted.__annotations__ if flags.get(name) is not None}
    with blaming_flags(given):
        Options.parse(given, accepted)
    return given

"""What the commands that run the model have in common."""

from __future__ import annotations

import abc
import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...calibration import Calibration, load_calibration
from ...options import Options, RenderOptions
from ...results import Completion, Decision, Ranking
from .. import models
from ..display import Screen
from ..errors import CommandError, blaming_flags
from ..learning import made_with
from ..readers.records import Cells

if TYPE_CHECKING:
    from ...model import Model

Result = Completion | Ranking | Decision
Messages = list[dict[str, Any]]


class Query(NamedTuple):
    """A prompt, or a text to score with the prompt that it answers."""

    text: str | Messages
    prompt: str | Messages | None = None
    source: str | None = None
    # The library opens each when its row starts, so that only a few are in memory.
    images: Sequence[Path | str] = ()


def illustrated(text: str | Messages, images: Sequence[Path | str]) -> str | Messages:
    """The parts of a message that has `images` before `text`."""
    if not images:
        return text
    if not isinstance(text, str):
        raise CommandError("a chat holds its own pictures, so it excludes --image-column")
    return [*({"type": "image", "image": it} for it in images), {"type": "text", "text": text}]


class Command(abc.ABC):
    """Built from flags and small files, so that mistakes show before the model is loaded."""

    accepted: ClassVar[type]  # The TypedDict of the library call's options.
    columns: list[str]  # The spreadsheet columns that a result fills.
    last_columns: tuple[str, ...] = ()  # Those that follow the column `error`.
    takes_prompts = True
    model: Model

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.options = _library_options(args, self.accepted)
        # All that decides a result. A job is resumed only if none of it has changed.
        self.settings: dict[str, Any] = {**self.options, "system": args.system}
        self.settings.pop("fast_forward", None)
        self.calibration: Calibration | None = None
        if path := getattr(args, "calibration", None):
            self.calibration = load_calibration(path)
            self.settings["calibration"] = models.digest(path)

    def resume(self, earlier: Mapping[str, Any]) -> None:  # noqa: B027
        """Go on as a job with the `earlier` settings was begun, where the flags leave that open."""

    def check_calibration(self, model: Mapping[str, object]) -> None:
        """Refuse one that was made with other flags, or under another `model`."""
        if self.calibration:
            flags = made_with.of_settings(self.settings | {"template": self.args.template})
            if not self.args.input:  # One prompt comes filled in.
                del flags["--template"]
            made_with.check(self.args.calibration, self.calibration, {**flags, **model})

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
        if self.calibration:
            known: dict[str, object] = {**model._encoder.origin}
            if "--model" in self.calibration._made_with:
                files = models.fingerprint(model, self.args)
                known |= made_with.of_settings(files, made_with.OF_FILES)
            self.check_calibration(known)
            self.try_calibration(self.calibration)

    def try_calibration(self, calibration: Calibration) -> None:
        """Raise if it is for another kind of result, or for other options or questions."""
        if not isinstance(result := next(self.run([self.query(Query("N/A"))])), Exception):
            self.calibrated(result)

    def calibrated(self, result: Result) -> Any:
        """What the calibration makes of `result`; without one, `result` itself."""
        if not self.calibration:
            return result
        try:
            return self.calibration.apply(result)
        except ValueError as error:  # It must not pass for a damaged row of a job.
            raise CommandError(f"{self.args.calibration}: {error}") from None

    def query(self, given: Query) -> Query:
        """What to ask about a row or the command's argument. Raises if it makes no sense."""
        return Query(self._prompt(given.text, given.images), source=given.source)

    def _prompt(self, prompt: str | Messages, images: Sequence[Path | str]) -> str | Messages:
        if images:
            prompt = [{"role": "user", "content": illustrated(prompt, images)}]
        if self.args.system is None:
            return prompt
        chat = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        if any(message.get("role") == "system" for message in chat):
            raise CommandError("the chat has a system message of its own, so it excludes --system")
        return [{"role": "system", "content": self.args.system}, *chat]

    def _options_for(self, queries: Sequence[Query]) -> dict[str, Any]:
        has_sources = any(each.source is not None for each in queries)
        return self.options | ({"source": [it.source for it in queries]} if has_sources else {})

    def render(self, query: Query) -> str:
        """What the model is fed for `query`."""
        options = {n: it for n, it in self.options.items() if n in RenderOptions.__annotations__}
        return self.model.render(query.text, **options)

    @abc.abstractmethod
    def run(self, queries: Sequence[Query]) -> Iterator[Result | Exception]:
        """Each query's result or error, in order."""

    def run_one(self, query: Query, screen: Screen | None) -> Result | Exception:
        return next(self.run([query]))

    def finish(self, result: Any) -> Result | Exception:
        """`result` as it is to be reported."""
        return result

    def record(self, result: Any) -> dict[str, Any]:
        """What JSON output says of a row: its `result`, and any keys beside that."""
        return {"result": result.to_dict()}

    def to_html(self, result: Any) -> str:
        return str(result.to_html())

    @abc.abstractmethod
    def show(self, result: Any, screen: Screen | None) -> None:
        """Print the result of `run_one`: on the terminal's `screen`, or else plainly."""

    @abc.abstractmethod
    def cells(self, result: Any, row: Cells) -> Cells:
        """The values of `columns` for the result of an input row."""

    def figure_of(self, error: str) -> str | None:
        """The figure of `summarise` that a row with this error counts towards, if any."""
        return None

    @abc.abstractmethod
    def summarise(self, rows: Iterable[Cells]) -> Mapping[str, float | None]:
        """A job's figures, from each result's `cells`. Those read back from CSV are text."""


def _library_options(args: argparse.Namespace, accepted: type) -> dict[str, Any]:
    flags = vars(args) | {"prior": None}  # The flag names a file, not a prompt.
    flags["thinking"] = flags.get("thinking_budget") or flags.get("thinking")
    flags["logit_bias"] = dict(flags.get("logit_bias") or ()) or None
    given = {name: flags[name] for name in accepted.__annotations__ if flags.get(name) is not None}
    with blaming_flags(given):
        Options.parse(given, accepted)
    return given

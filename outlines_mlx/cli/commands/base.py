"""What the commands that run the model have in common."""

from __future__ import annotations

import abc
import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...calibration import Calibration, Drift, load_calibration
from ...options import Options, RenderOptions
from ...origins import Settings, options_in
from ...results import Completion, Decision, Extraction, Ranking
from .. import made_with, migration, models
from ..display import Screen
from ..errors import CommandError, blaming_flags
from ..readers.records import Cells

if TYPE_CHECKING:
    from ...documents import Document
    from ...model import Model
    from ...tasks import Task

Result = Completion | Ranking | Decision | Extraction
Messages = list[dict[str, Any]]

_MADE_FOR = {"answer": "choices", "decision": "questions", "record": "JSON records"}


class Query(NamedTuple):
    """A prompt, or a text to score with the prompt that it answers."""

    text: str | Messages
    prompt: str | Messages | None = None
    source: str | None = None
    # The library opens each when its row starts, so that only a few are in memory.
    images: Sequence[Path | str] = ()
    # A document in place of the text.
    file: Path | Document | str | None = None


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
    calibrates: ClassVar[str | None] = None  # The type of calibration that fits, if it is known.
    columns: list[str]  # The spreadsheet columns that a result fills.
    last_columns: tuple[str, ...] = ()  # Those that follow the column `error`.
    takes_prompts = True
    model: Model
    task: Task[Any]

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.calibration: Calibration | None = None
        self.calibrated_with: Settings = {}
        if path := getattr(args, "calibration", None):
            self.calibration = load_calibration(path)
            self.calibrated_with = dict(self.calibration._made_with)
            if self.calibrates not in (None, self.calibration._type):
                raise CommandError(f"{path} was made for {_MADE_FOR[self.calibration._type]}")
        self.options = _library_options(args, self.accepted, self.calibrated_with)
        # All that decides a result. `prepare` adds the task's own to what the flags say.
        with blaming_flags(self.options):
            self.settings = Options.parse(self.options, self.accepted).changed()
        self.settings |= {"system": args.system, "calibration": path and models.digest(path)}
        if args.input:
            self.settings["template"] = args.template
        self.origin: Settings = {}

    def resume(self, earlier: Settings, prior: dict[str, float] | None) -> None:  # noqa: B027
        """Go on as a job was begun, where the flags leave that open."""

    @abc.abstractmethod
    def build(self, options: dict[str, Any]) -> Task[Any]:
        """The task that the flags describe, on `self.model`."""

    def prepare(self, model: Model) -> None:
        """Build the task, and fail now on what would fail every row."""
        self.model, options = model, dict(self.options)
        if (self.args.chat or self.args.system is not None) and not model.has_chat_template:
            raise CommandError(
                "the model has no chat template, which --chat and --system need; "
                "supply one with --chat-template"
            )
        if self.args.input and self.takes_prompts:  # A row must not pass for a rendered chat.
            options.setdefault("chat", model.has_chat_template)
        with blaming_flags(options):
            self.task = self.build(options)
        self.settings, self.origin = self.task.settings | self.settings, self.task.origin
        self.check_calibration(self.settings, self.origin)

    def check_calibration(self, settings: Settings, origin: Settings) -> None:
        if not self.calibration:
            return
        if "--model" in self.calibrated_with:
            settings = settings | migration.file_digests(self)
        if "prior" in self.options:  # The scores, where a job's settings say "batch".
            settings = settings | {"prior": self.options["prior"]}
        made_with.check_flags(self.args.calibration, self.calibrated_with, settings)
        made_with.check(self.args.calibration, self.calibrated_with, origin)

    def calibrated(self, result: Result) -> Any:
        """What the calibration makes of `result`; without one, `result` itself."""
        if not self.calibration:
            return result
        try:
            return self.calibration.apply(result)
        except ValueError as error:  # It must not pass for a damaged row of a job.
            raise CommandError(f"{self.args.calibration}: {error}") from None

    def drift(self) -> Drift | None:
        """A watch over a job's calibrated results, if they are."""
        return self.calibration.drift() if self.calibration else None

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

    def render(self, query: Query) -> str:
        """What the model is fed for `query`."""
        options = {n: it for n, it in self.options.items() if n in RenderOptions.__annotations__}
        return self.model.render(query.text, **options)

    def run(self, queries: Sequence[Query]) -> Iterator[Result | Exception]:
        """Each query's result or error, in order."""
        from ...running import run

        own = {name: [getattr(each, name) for each in queries] for name in ("prompt", "source")}
        own = {name: it for name, it in own.items() if any(each is not None for each in it)}
        return run(self.task, [each.text for each in queries], own)

    def run_one(self, query: Query, screen: Screen | None) -> Result | Exception:
        return next(self.run([query]))

    def finish(self, result: Any) -> Result | Exception:
        """`result` as it is to be reported, or why it cannot be."""
        try:
            self.calibrated(result)
        except CommandError as error:
            return error
        return result

    def record(self, result: Any) -> dict[str, Any]:
        """What JSON output says of a row: its `result`, and any keys beside that."""
        record = {"result": result.to_dict()}
        if not self.calibration:
            return record
        final = self.calibrated(result)
        if isinstance(final, Decision | Extraction):
            record = {"result": final.to_dict(), "uncalibrated": record["result"]}
        elif isinstance(final, dict):
            record["calibrated"] = {pointer: it.to_dict() for pointer, it in final.items()}
        else:
            record["calibrated"] = final.to_dict()
        return record | verdict_on(final)

    def to_html(self, result: Any) -> str:
        return str(self.calibrated(result).to_html())

    def show(self, result: Any, screen: Screen | None) -> None:
        """Print the result of `run_one`: on the terminal's `screen`, or else plainly."""
        print(result)

    @abc.abstractmethod
    def cells(self, result: Any, row: Cells) -> Cells:
        """The values of `columns` for the result of an input row."""

    def figure_of(self, error: str) -> str | None:
        """The figure of `summarise` that a row with this error counts towards, if any."""
        return None

    @abc.abstractmethod
    def summarise(self, rows: Iterable[Cells]) -> Mapping[str, float | None]:
        """A job's figures, from each result's `cells`. Those read back from CSV are text."""


def verdict_on(calibrated: Any) -> dict[str, Any]:
    """The promise for a whole row, which is more than that each of its answers is accepted."""
    return {"accepted": calibrated.accepted, "reason": calibrated.reason}


def _library_options(args: argparse.Namespace, accepted: type, calibrated: Settings) -> Settings:
    """What the flags say, and else what the calibration was made with."""
    flags, options = vars(args) | {"prior": None}, options_in(calibrated)
    # Here a prior is a file of scores, and never a prompt.
    if getattr(args, "prior", None) or not isinstance(options.get("prior"), dict):
        options.pop("prior", None)
    flags["thinking"] = flags.get("thinking_budget") or flags.get("thinking")
    flags["logit_bias"] = dict(flags.get("logit_bias") or ()) or None
    options |= {name: value for name, value in flags.items() if value is not None}
    return {name: options[name] for name in accepted.__annotations__ if name in options}

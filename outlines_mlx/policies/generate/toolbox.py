"""The tools of a call: checked, described for the template, and compiled for the mask."""

import dataclasses
import functools
import math
import threading
from collections.abc import Mapping

from ... import limits
from ...chat.prompts import PromptEncoder
from ...chat.tool_prompts import KNOWN_FORMATS, SAMPLE_CHAT
from ...chat.tools import PLAIN, ToolFormat
from ...constraints.compiler import Compiler
from ...constraints.constraint import Language, Violation, language_of, matches
from ...constraints.schema.compiling import JsonStyle
from ...constraints.schema.deadline import Deadline
from ...constraints.string_argument import StringArgument
from ...engine.engine import Engine
from ...engine.protocol import Policy, Progress, Request
from ...engine.scheduler import Scheduler
from ...errors import ConstraintError, ContextLengthError, PromptError
from ...options import Options
from ...tokens.vocabulary import MarkupVocabulary, Vocabulary
from ..context import RequestContext
from ..scorer import CandidateScorer
from .tool_schemas import INPUT, Described, describe

# A model knows a format if it opens the sample call in it with at least this probability.
_KNOWN = 0.1


@dataclasses.dataclass(frozen=True)
class Tool:
    """The model is shown every tool. It may call those that have a `language` for arguments."""

    name: str
    definition: Mapping[str, object]
    language: Language | None
    # How it is called, and what the arguments are written with. Both are the model's.
    format: ToolFormat
    vocabulary: Vocabulary


class Toolbox:
    def __init__(self, encoder: PromptEncoder, engine: Engine) -> None:
        self._encoder, self._engine = encoder, engine
        self._format = encoder.format.tools
        self._lock = threading.Lock()

    def setup(self) -> list[Request]:
        """What has yet to run before `format` is known."""
        return [] if self._format else [self._find_format]

    @property
    def format(self) -> ToolFormat:
        """The user's or the template's, or else the one that the model turns out to know."""
        with self._lock:
            for request in self.setup():
                scheduler = Scheduler(self._engine)
                job = scheduler.add(request)
                while not job.done:
                    scheduler.step()
                if job.error:
                    raise job.error
        return self._format or PLAIN

    def _find_format(self, progress: Progress) -> Policy[None]:
        """Ask for a call, and score the opening of each known format as the answer."""
        encoder = self._encoder
        try:
            prompt = encoder.encode(SAMPLE_CHAT, Options())
            # A closing quote would share its token with the name in some vocabularies.
            openings = {it: prompt.lead + it.opening.rstrip(' "') for it in KNOWN_FORMATS.values()}
            paths = {it: [tuple(encoder.encode_markup(b"", text))] for it, text in openings.items()}
            longest = max(len(path) for (path,) in paths.values())
            encoder.check_fits("the sample call", len(prompt.tokens) + longest)
        except (PromptError, ContextLengthError):
            self._format = PLAIN
            return
        ctx = RequestContext.begin(encoder, prompt, Options(), progress)
        logprobs = yield from CandidateScorer(ctx, paths).score_all(prompt.tokens)
        best = max(logprobs, key=logprobs.__getitem__)
        self._format = best if logprobs[best] >= math.log(_KNOWN) else PLAIN

    def prepare(self, options: Options) -> Options:
        """`options` with `Tool`s as its tools, and "auto" or "required" as its `tool_choice`."""
        if not options.tools and (options.tool_choice, options.allowed_tools) == ("auto", None):
            return options
        limits.TOOLS.check(len(options.tools))
        described = [describe(tool) for tool in options.tools]
        names = [each.function["name"] for each in described]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tools have the same name, {twice!r}")
        choice, allowed = options.tool_choice, options.allowed_tools
        if choice == "none":
            return dataclasses.replace(options, tools=(), tool_choice="auto", allowed_tools=None)
        if choice not in ("auto", "required"):
            if allowed is not None:
                raise ValueError("tool_choice names a tool, so it excludes allowed_tools")
            choice, allowed = "required", (choice,)
            options = dataclasses.replace(options, parallel_tool_calls=False)
        if unknown := [name for name in allowed or () if name not in names]:
            raise ValueError(f"tool_choice allows {unknown[0]!r}, which is not among the tools")
        if choice == "required" and (not names or allowed == ()):
            raise ValueError("tool_choice 'required' needs tools")
        if options.parallel_tool_calls is None:
            # A model that has not learnt to call, and is made to, tends to repeat its call.
            may_repeat = choice == "auto" or self.format != PLAIN
            options = dataclasses.replace(options, parallel_tool_calls=may_repeat)

        tools, format, deadline = [], self.format, Deadline()
        for name, each in zip(names, described, strict=True):
            language = None
            if allowed is None or name in allowed:
                limits.TOOL_SECONDS.check(deadline.spent)
                language = self._compile(name, each)
            definition = {"type": "function", "function": each.function}
            tools.append(Tool(name, definition, language, format, self._vocabulary))
        return dataclasses.replace(options, tools=tuple(tools), tool_choice=choice)

    def _compile(self, name: str, tool: Described) -> Language:
        try:
            language = language_of(self._compiler.compile(tool.arguments, self._style))
            if tool.content is None:
                return language
            return self._held_to(language_of(self._compiler.compile(tool.content)), language)
        except ConstraintError as error:
            raise ConstraintError(f"the parameters of {name!r}: {error}") from None

    def _held_to(self, content: Language, arguments: Language) -> Language:
        """A custom tool's `arguments`, whose one string is a text of `content`."""

        def parse(text: str) -> object:
            value = arguments.parse(text)
            # In a format without escapes, a closing tag within the text ends it early.
            if not matches(content.grammar, value[INPUT].encode()):
                raise Violation("the input does not follow the tool's grammar")
            return value

        assert self._style.syntax is not None
        grammar = StringArgument(content.grammar, INPUT, self._style.syntax)
        return dataclasses.replace(arguments, grammar=grammar, parse=parse)

    @functools.cached_property
    def _style(self) -> JsonStyle:
        format, control = self.format, self._encoder.control
        sequels = (control.names.split(text)[0] for text in (format.more or "", format.ending))
        return JsonStyle(syntax=format.syntax._replace(sequels=tuple(filter(None, sequels))))

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        plain, syntax = self._encoder.vocabulary, self.format.syntax
        markup = self._encoder.control.found_in("\n".join(syntax.markup()))
        return MarkupVocabulary(plain, markup) if markup else plain

    @functools.cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._vocabulary, cached=2 * limits.TOOLS.most)

"""A turn with tools: text until the model opens a call, and then calls that cannot be invalid."""

import bisect
import dataclasses
import itertools
import math
import re
import secrets
from collections.abc import Mapping
from typing import Any

from ...chat.prompts import Prompt
from ...chat.reasoning import first_marker
from ...chat.tools import LIST_START, ToolFormat
from ...constraints.constraint import Language
from ...constraints.string_argument import StringArgument
from ...engine.protocol import Policy
from ...errors import PromptError
from ...results import Completion, Ranking, Token, ToolCall
from ...results.calls import CallStart
from ...results.logspace import log_sum, softmax
from ...tokens.speller import Speller
from ...tokens.vocabulary import shared_length
from ..context import RequestContext
from ..scorer import CandidateScorer, Path
from .answers import answer, attempts
from .arguments import ArgumentSpeller
from .openings import CallDetectingWriter, OpenedCall
from .toolbox import Tool


class ToolTurn:
    """`ctx.options.tools` come from a `Toolbox`. `language` is for an answer without calls."""

    def __init__(self, ctx: RequestContext, language: Language | None) -> None:
        self._ctx, self._language = ctx, language
        tools: tuple[Any, ...] = ctx.options.tools
        self._format: ToolFormat = tools[0].format
        self._tools: dict[str, Tool] = {tool.name: tool for tool in tools if tool.language}
        self._calls: list[ToolCall] = []
        self._probability: float | None = None
        self._limit = ctx.options.max_tokens

    def run(self) -> Policy[Completion]:
        ctx, format = self._ctx, self._format
        context, lead = self._call_prefix()
        opening = lead + format.opening
        is_required = ctx.options.tool_choice == "required"
        if not self._tools or (format.header and context == ctx.prompt.tokens):
            if is_required:
                raise PromptError("in this model's format, a call cannot follow a begun answer")
            self._probability = 0.0
            return self._result((yield from answer(ctx, self._language)))
        ctx.encoder.check_fits("the prompt with a call's start", self._max_length(context, opening))

        completion = self._without_text()
        if is_required:
            pass
        elif self._language or format.header:
            # What follows cannot turn into a call, so this is the only place to decide.
            self._probability = yield from self._probability_of_call(context, lead)
            if not self._sample_bool(self._probability, "call"):
                return self._result((yield from answer(ctx, self._language)))
        else:
            completion, opened = yield from self._write_until_call()
            if not opened:
                return self._result(completion)
            context, opening = opened
        written = len(self._ctx.prompt.tokens) + len(completion.tokens)
        if not (yield from self._write_calls(context, opening, min(written, len(context)))):
            completion = dataclasses.replace(completion, finish_reason="length")
        return self._result(completion)

    def _without_text(self) -> Completion:
        return self._ctx.completion(Speller(), None, _value=None if self._language else "")

    def _write_until_call(self) -> Policy[tuple[Completion, tuple[list[int], str] | None]]:
        """The text, and the context and opening of the call that follows it, if one does.

        A call's first token can be the likeliest though text is likelier than a call, since text
        has many beginnings. So a greedy turn calls exactly if its probability is above a half.
        """
        ctx, (context, lead) = self._ctx, self._call_prefix()
        options = ctx.options
        is_greedy = not (options.temperature or options.sampler or options.logit_bias)
        self._probability = at_once = yield from self._probability_of_call(context, lead)
        if is_greedy and self._sample_bool(at_once, "call"):
            return self._without_text(), (context, lead + self._format.opening)

        avoided: dict[int, float] = {}
        while True:
            watcher = CallDetectingWriter(ctx, self._limit, avoided)
            if thought := (yield from watcher.run()):
                self._ctx, self._limit = thought, self._limit - thought.reasoning_tokens
                return (yield from self._write_until_call())
            completion, opened = watcher.completion(), watcher.opened
            if not opened:
                return completion, None
            if completion.text:
                self._probability = at_once + (1 - at_once) * (yield from self._over_end(opened))
            else:  # It may spell the opening in ways of its own.
                avoided[opened.token] = opened.probability
                self._probability = at_once = min(1.0, max(at_once, sum(avoided.values())))
            if opened.probability and (self._probability > 0.5 or not is_greedy):
                self._limit -= len(completion.tokens)
                return completion, (opened.context, opened.opening)
            if completion.text:
                return completion, None

    def _over_end(self, opened: OpenedCall) -> Policy[float]:
        """The probability of a call that follows text, against that of ending the turn there."""
        if not opened.probability:
            return 0.0
        paths: Mapping[str, list[Path]] = {"end": [(it,) for it in self._ctx.vocabulary.end_tokens]}
        logprobs = yield from CandidateScorer(self._ctx, paths).score_all(opened.before)
        return softmax([math.log(opened.probability), logprobs["end"]])[0]

    def _write_calls(self, context: list[int], opening: str, counted: int) -> Policy[bool]:
        """Returns whether the model made all the calls that it wanted to.

        Only arguments use up the limit, so a call is never cut within its markup. Usage counts all
        that follows the first `counted` tokens, as far as the limit goes.
        """
        ctx, format, countable = self._ctx, self._format, self._limit
        while self._limit > 0 and ctx.room(self._max_length(context, opening)) >= 0:
            name, ranking = yield from self._pick_tool(context, opening)
            start = CallStart(f"call_{secrets.token_hex(12)}", name)
            self._send(start)
            context = context + self._encode(opening + name + name.join(format.middle))
            arguments, context, overshoot = yield from self._write_arguments(name, context)

            is_whole = arguments.finish_reason != "length"
            ending = format.ending[len(overshoot) :] if format.ending.startswith(overshoot) else ""
            goes_on = False
            if is_whole and format.more is not None and format.more.startswith(overshoot):
                opening = format.more.removeprefix(overshoot)
                if ctx.options.parallel_tool_calls:
                    goes_on = yield from self._has_another_call(context, opening, ending)
            closing = self._length_to_end(ending) if is_whole and not goes_on else 0
            spent = min(len(context) - counted + closing, countable)
            counted, countable = len(context), countable - spent
            self._add(start, arguments, ranking, spent)
            if not goes_on:
                return is_whole
        return False

    def _add(
        self, start: CallStart, arguments: Completion, ranking: Ranking | None, spent: int
    ) -> None:
        usage = dataclasses.replace(arguments.usage, completion_tokens=spent)
        self._calls.append(ToolCall(*start, dataclasses.replace(arguments, usage=usage), ranking))
        self._send(self._calls[-1])
        self._limit -= max(1, len(arguments.tokens))

    def _length_to_end(self, markup: str) -> int:
        ends = self._ctx.vocabulary.end_tokens
        return len([*itertools.takewhile(lambda token: token not in ends, self._encode(markup))])

    def _write_arguments(
        self, name: str, context: list[int]
    ) -> Policy[tuple[Completion, list[int], str]]:
        """Also returns the context after them, and what that has of the text that follows."""
        ctx, tool = self._ctx, self._tools[name]
        assert tool.language is not None
        options = dataclasses.replace(ctx.options, stop_at=(), max_tokens=self._limit)
        if isinstance(tool.language.grammar, StringArgument):  # Its texts are too dear to list.
            options = dataclasses.replace(options, rank_fields=False)
        inner = dataclasses.replace(
            ctx,
            prompt=Prompt(context, is_chat=True, text=""),
            options=options,
            seed=ctx.key("call", len(self._calls)),
            reasoning=None,
            reasoning_tokens=0,
            own_vocabulary=tool.vocabulary,
        )
        language = yield from inner.held(tool.language)
        arguments, writer = yield from attempts(inner, language)
        assert isinstance(writer.speller, ArgumentSpeller)
        return arguments, writer.context, writer.speller.overshoot

    def _pick_tool(self, context: list[int], opening: str) -> Policy[tuple[str, Ranking | None]]:
        """By the likelihood of each whole name."""
        if len(self._tools) == 1:
            return next(iter(self._tools)), None
        ctx, paths = self._ctx, self._names(opening)
        every = sorted(itertools.chain(*paths.values()))
        shared = min(shared_length(every[0], every[-1]), min(map(len, every)) - 1)
        paths = {name: [path[shared:] for path in each] for name, each in paths.items()}
        scorer = CandidateScorer(ctx, paths)
        logprobs = yield from scorer.score_all([*context, *every[0][:shared]])
        names = sorted(logprobs)
        scores = [logprobs[name] + max(map(ctx.logit_bias_of, paths[name])) for name in names]
        name = names[ctx.sample_candidate(scores, "tool", len(self._calls))]
        return name, scorer.ranking(logprobs, str)

    def _probability_of_call(self, context: list[int], lead: str) -> Policy[float]:
        """The probability that the answer starts with a call."""
        format = self._format
        if format.tag and not format.header:
            gap = format.opening[: format.opening.index(format.tag)]
            sign = format.tag + LIST_START if format.is_list else format.tag
            calls = [tuple(self._encode(text + sign)) for text in {lead + gap, ""}]
        else:
            calls = list(itertools.chain(*self._names(lead + format.opening).values()))
        paths = {"call": calls}
        if format.header:
            paths["text"] = [tuple(self._encode(lead + format.header))]
            # gpt-oss may also name the channel of calls first, and the function after it.
            channel = re.match(rf"{re.escape(first_marker(format.header))}\w+", format.middle[0])
            calls += [tuple(self._encode(lead + channel[0]))] if channel else []
        logprobs = yield from CandidateScorer(self._ctx, paths).score_all(context)
        if format.header:
            return softmax([logprobs["call"], logprobs["text"]])[0]
        return min(1.0, math.exp(logprobs["call"]))

    def _has_another_call(self, context: list[int], more: str, ending: str) -> Policy[bool]:
        """Whether another call follows: all that opens it, against a token that does not."""
        onward, away = self._encode(more.rstrip(" ")), self._encode(ending)
        if not onward or self._ctx.room(len(context) + len(onward) + 1) < 0:
            return not onward
        shared = min(shared_length(onward, away), len(onward) - 1)
        enders = {*away[shared : shared + 1], *self._ctx.vocabulary.end_tokens} - {onward[shared]}
        paths: Mapping[str, list[Path]] = {
            "call": [tuple(onward)],
            "end": [(*onward[:shared], token) for token in enders],
        }
        logprobs = yield from CandidateScorer(self._ctx, paths).score_all(context)
        if log_sum(logprobs.values()) == -math.inf:
            return False
        return self._sample_bool(softmax([logprobs["call"], logprobs["end"]])[0], len(self._calls))

    def _sample_bool(self, probability: float, step: object) -> bool:
        scores = [
            math.log(share) if share > 0 else -math.inf for share in (1 - probability, probability)
        ]
        return bool(self._ctx.sample_candidate(scores, "whether", step))

    def _names(self, opening: str) -> dict[str, list[Path]]:
        """For each tool, `opening` and its name, up to the token that shows where that ends."""
        spellings = self._ctx.vocabulary.spellings

        def path(name: str, after: str) -> Path:
            tokens = self._encode(opening + name + after)
            ends = list(itertools.accumulate(len(spellings[token]) for token in tokens))
            return tuple(tokens[: bisect.bisect_right(ends, len((opening + name).encode())) + 1])

        return {
            name: list({path(name, after): None for after in self._format.after_name(name)})
            for name in self._tools
        }

    def _call_prefix(self) -> tuple[list[int], str]:
        """The prompt without what only an answer has, and the text from there to an opening."""
        tokens, header = self._ctx.prompt.tokens, self._format.header.rstrip(" ").encode()
        if self._format.is_prompted:  # Such a call is an answer like any other.
            return tokens, self._ctx.prompt.lead
        end, tail = len(tokens), b""
        while end and len(tail) < len(header):
            end -= 1
            tail = self._ctx.vocabulary.spellings[tokens[end]] + tail
        if not tail.endswith(header):
            return tokens, ""
        return tokens[:end], tail.removesuffix(header).decode(errors="ignore")

    def _max_length(self, context: list[int], opening: str) -> int:
        """The most tokens that the context may have when the arguments start."""
        name = max(self._tools, key=len)
        return (
            len(context) + len(self._encode(opening + name.join(self._format.middle))) + len(name)
        )

    def _send(self, *events: CallStart | Token | ToolCall) -> None:
        if self._ctx.streams:
            self._ctx.progress.stream.extend(events)

    def _encode(self, markup: str) -> list[int]:
        return self._ctx.encoder.encode_markup(b"", markup)

    def _result(self, completion: Completion) -> Completion:
        written = sum(call.completion.usage.completion_tokens for call in self._calls)
        retries = sum(call.completion.usage.attempts - 1 for call in self._calls)
        usage = dataclasses.replace(
            completion.usage,
            # The cache may hold the start of a call too, which is no part of the prompt.
            cached_tokens=min(self._ctx.progress.cached_tokens, completion.usage.prompt_tokens),
            completion_tokens=completion.usage.completion_tokens + written,
            forward_passes=self._ctx.progress.forward_passes,
            attempts=completion.usage.attempts + retries,
        )
        calls = tuple(self._calls)
        return dataclasses.replace(
            completion, usage=usage, tool_calls=calls, call_probability=self._probability
        )

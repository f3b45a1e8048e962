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
from ...chat.tools import PLAIN
from ...constraints.constraint import Language
from ...engine.protocol import Policy
from ...errors import PromptError
from ...results import Completion, Ranking, ToolCall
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
        self._format = ctx.encoder.format.calls
        tools: tuple[Any, ...] = ctx.options.tools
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

        completion = ctx.completion(Speller(), None, _value=None if self._language else "")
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
            context, opening, _ = opened
        if not (yield from self._write_calls(context, opening)):
            completion = dataclasses.replace(completion, finish_reason="length")
        return self._result(completion)

    def _write_until_call(self) -> Policy[tuple[Completion, OpenedCall | None]]:
        self._probability = at_once = yield from self._probability_of_call(*self._call_prefix())
        watcher = CallDetectingWriter(self._ctx, self._limit)
        if thought := (yield from watcher.run()):
            self._ctx, self._limit = thought, self._limit - thought.reasoning_tokens
            return (yield from self._write_until_call())
        completion, opened = watcher.completion(), watcher.opened
        self._limit -= len(completion.tokens)
        if opened and completion.text:
            self._probability = at_once + (1 - at_once) * opened.probability
        elif opened:  # It may have spelled the opening in a way of its own.
            self._probability = max(at_once, opened.probability)
        return completion, opened

    def _write_calls(self, context: list[int], opening: str) -> Policy[bool]:
        """Returns whether the model made all the calls that it wanted to."""
        ctx, format = self._ctx, self._format
        while self._limit > 0 and ctx.room(self._max_length(context, opening)) >= 0:
            name, ranking = yield from self._pick_tool(context, opening)
            start = CallStart(f"call_{secrets.token_hex(12)}", name)
            self._send(start)
            context = context + self._encode(opening + name + name.join(format.middle))
            arguments, context, overshoot = yield from self._write_arguments(name, context)
            self._calls.append(ToolCall(*start, arguments, ranking))
            self._send(self._calls[-1])
            self._limit -= max(1, len(arguments.tokens))
            if arguments.finish_reason == "length":
                return False
            more = format.more if ctx.options.parallel_tool_calls else None
            if more is None or not more.startswith(overshoot):
                return True
            opening = more.removeprefix(overshoot)
            ending = format.ending[len(overshoot) :] if format.ending.startswith(overshoot) else ""
            if not (yield from self._has_another_call(context, opening, ending)):
                return True
        return False

    def _write_arguments(
        self, name: str, context: list[int]
    ) -> Policy[tuple[Completion, list[int], str]]:
        """Also returns the context after them, and what that has of the text that follows."""
        ctx, tool = self._ctx, self._tools[name]
        assert tool.language is not None
        options = dataclasses.replace(ctx.options, stop_at=(), max_tokens=self._limit)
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
            calls = [tuple(self._encode(text + format.tag)) for text in {gap, ""}]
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
        if self._format is PLAIN:  # Such a call is an answer like any other.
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

    def _send(self, event: CallStart | ToolCall) -> None:
        if self._ctx.streams:
            self._ctx.progress.stream.append(event)

    def _encode(self, markup: str) -> list[int]:
        return self._ctx.encoder.encode_markup(b"", markup)

    def _result(self, completion: Completion) -> Completion:
        written = sum(len(call.completion.tokens) for call in self._calls)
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

"""Free reasoning, before the answer."""

import bisect
import dataclasses
import itertools

from ...chat.prompts import Prompt
from ...chat.reasoning import Reasoning
from ...constraints.constraint import FreeText
from ...engine.protocol import ForwardRequest, LogitsQuery, Policy
from ...results import Token
from ...results.calls import Thought
from ..context import RequestContext
from ..healing import Start
from .writer import Writer

# The most tokens of whitespace that a model may put between its reasoning and its answer.
_MAX_GAP = 2


def think(ctx: RequestContext) -> Policy[RequestContext]:
    """`ctx` with the open think block at the end of its prompt filled in and closed."""
    if not ctx.prompt.is_thinking:
        return ctx
    return (yield from reason(ctx, ctx.options.thinking or 0, ctx.prompt.tokens))


def reason(ctx: RequestContext, budget: int, context: list[int]) -> Policy[RequestContext]:
    """Reason after `context`, which has opened a block, and close that as the template does."""
    encoder, reasoning = ctx.encoder, ctx.encoder.format.reasoning
    assert reasoning is not None
    options = dataclasses.replace(ctx.options, stop_at=(reasoning.stop,), top_logprobs=0)
    inner = dataclasses.replace(ctx, options=options)
    room = ctx.room(len(context) + len(encoder.encode_markup(b"", reasoning.closing)))
    # The answer keeps its `max_tokens`, or half of the room if that is less.
    limit = int(min(budget, max(room - ctx.options.max_tokens, room / 2)))
    writer = _ReasoningWriter(inner, Start(context, FreeText(encoder.reasoning_mask)), limit)
    yield from writer.write()

    thought = ctx.vocabulary.decode(writer.output).partition(reasoning.stop.encode())[0]
    if reasoning.is_exact and reasoning.closing[0].isspace():
        thought = thought.rstrip()
    text = thought.decode(errors="replace").strip("\n")
    writer.send_rest(text)
    closing = reasoning.closing.rstrip(" ")
    tokens = _closed(ctx, context, writer.output, thought, closing)
    encoder.check_fits("the prompt with its think block", len(tokens))
    tokens, lead = yield from _gap(ctx, reasoning, tokens)
    count = len(tokens) - len(ctx.prompt.tokens)
    if not ctx.prompt.is_thinking:  # The budget is then `max_tokens`, which nothing may pass.
        count = min(count, max(0, budget + len(context) - len(ctx.prompt.tokens)))
    return dataclasses.replace(
        ctx,
        prompt=Prompt(tokens, ctx.prompt.is_chat, "", is_at_answer=True, lead=lead),
        reasoning=text,
        reasoning_tokens=count,
    )


class _ReasoningWriter(Writer):
    """Streams text and no tokens. Whitespace waits, since the reasoning loses it at its ends."""

    _held = ""
    _sent_length = 0

    def _send(self, tokens: list[Token]) -> None:
        text = self._held + "".join(token.text for token in tokens)
        text = text if self._sent_length else text.lstrip("\n")
        ready = text.rstrip()
        self._held, self._sent_length = text[len(ready) :], self._sent_length + len(ready)
        if ready:
            self._ctx.progress.stream.append(Thought(ready))

    def send_rest(self, reasoning: str) -> None:
        rest = reasoning[self._sent_length :]
        if self._ctx.streams and (rest or not reasoning):
            self._ctx.progress.stream.append(Thought(rest))


def _closed(
    ctx: RequestContext, context: list[int], output: list[int], thought: bytes, closing: str
) -> list[int]:
    """The model's own tokens for `thought`, whose KV cache is at hand, and then `closing`."""
    vocabulary = ctx.vocabulary
    ends = [0, *itertools.accumulate(len(vocabulary.spellings[token]) for token in output)]
    kept = bisect.bisect_right(ends, len(thought)) - 1
    tokens, rest = context + output[:kept], thought[ends[kept] :]
    if tokens[-1] not in vocabulary.control:  # It may merge with the closing, as in ".\n".
        rest = vocabulary.spellings[tokens.pop()] + rest
    return tokens + ctx.encoder.encode_markup(rest, closing)


def _gap(
    ctx: RequestContext, reasoning: Reasoning, tokens: list[int]
) -> Policy[tuple[list[int], str]]:
    """The prompt and its lead. Where the template does not show the whitespace, the model does."""
    if reasoning.is_exact:
        return tokens, reasoning.closing[len(reasoning.closing.rstrip(" ")) :]
    for _ in range(int(min(_MAX_GAP, ctx.room(len(tokens)) // 2))):
        (result,) = yield ForwardRequest(tokens, [LogitsQuery(len(tokens), top=1)])
        spelling = ctx.vocabulary.spellings[result.top[0]]
        if spelling.startswith(b" ") and b"\n" not in spelling:
            return tokens, " "
        if not spelling.isspace():
            break
        tokens = [*tokens, result.top[0]]
    return tokens, ""

"""Generating an output, free or constrained, and trying again if a check rejects it."""

import dataclasses

from ...constraints.constraint import Language, Violation, matches
from ...constraints.distinct_keys import DistinctKeys
from ...engine.protocol import Policy
from ...errors import RejectedError
from ...results import Completion
from ...results.json_spans import parent_of
from ..context import RequestContext, pause_before_ranking
from ..healing import healed_start
from ..rank import choose
from .arguments import ArgumentFinder, ArgumentSpeller
from .cutoffs import discounts, token_groups
from .field_options import FieldFinder
from .free import free_text
from .rank_fields import FieldWriter
from .rejections import Rejections
from .writer import Writer

# Other tokens can spell a rejected text again. That is no new attempt, but it has a bound.
_SPELLINGS_PER_ATTEMPT = 8


def answer(ctx: RequestContext, language: Language | None) -> Policy[Completion]:
    if language is None:
        return (yield from free_text(ctx, ctx.options.max_tokens))
    language = yield from ctx.held(language)
    if language.choices:
        yield from pause_before_ranking(language)
        return (yield from choose(ctx, language))
    completion, _ = yield from attempts(ctx, language)
    return completion


def attempts(ctx: RequestContext, language: Language) -> Policy[tuple[Completion, Writer]]:
    """A text of `language`, and the writer of the attempt that gave it."""
    options = ctx.options
    # What is streamed cannot be taken back, so output that may be rejected is held until it passes.
    live = ctx.streams and not language.checked_afterwards
    rejections = Rejections()
    rejected: dict[str, Violation] = {}
    for run in range((1 + options.retries) * _SPELLINGS_PER_ATTEMPT):
        writer = _writer(dataclasses.replace(ctx, streams=live), language, rejections, run)
        if language.transcriber:
            writer.speller = ArgumentSpeller(language.transcriber(), writer.speller.skip)
            writer.ends_when_whole = True
        if language.is_json:
            writer.groups = token_groups(ctx.encoder.vocabulary)
        yield from writer.write()
        speller = writer.speller
        stopped = whole = writer.has_ended
        sampled = writer.length
        if speller.stop_string is not None:
            tokens = ctx.vocabulary.encode(speller.text.encode())
            stopped = whole = matches(language.grammar, tokens, ctx.vocabulary)
        elif not whole and options.on_limit == "close":
            closed = yield from writer.close(language.grammar, rejected)
            whole = closed and speller.stop_string is None
        writer.flush()

        text = speller.text
        value, violation = None, rejected.get(text)
        if whole and not violation:
            try:
                value = language.parse(text)
            except Violation as failure:
                violation = rejected[text] = failure
        completion = ctx.completion(
            speller,
            writer.end,
            attempts=len(rejected) if violation else len(rejected) + 1,
            finish_reason="stop" if stopped else "length",
            truncated=not whole,
            _value=value,
            language=language,
            _field_rankings=writer.field_rankings,
        )
        if not violation:
            if completion._is_json:
                lowered = discounts(completion, writer.masses, language.has_quotes)
                completion = dataclasses.replace(completion, _discounts=lowered)
            if ctx.streams and not live:
                ctx.progress.stream.extend(completion.tokens)
            return completion, writer
        fault = _end_of_fault(completion, violation)
        # A fault in the filler needs no rejection, since that will differ next time.
        if stopped or fault < sampled:
            rejections.add([step for step in writer.steps if step.at <= fault])
        if live or rejections.exhausted or len(rejected) > options.retries:
            break
    raise RejectedError(
        f"no valid output in {len(rejected)} attempts; in the last, {violation}", completion
    )


def _writer(
    ctx: RequestContext, language: Language, rejections: Rejections, attempt: int
) -> Writer:
    options, limit = ctx.options, ctx.options.max_tokens
    grammar = DistinctKeys(language.grammar) if language.has_free_keys else language.grammar
    start = healed_start(ctx, grammar)
    if not (options.ranks_fields and language.is_json):
        return Writer(ctx, start, limit, rejections, attempt)
    finder = FieldFinder(language.grammar)
    if language.transcriber and (transcriber := language.transcriber()).syntax.members:
        finder = ArgumentFinder(language.grammar, transcriber)
    return FieldWriter(ctx, start, limit, rejections, attempt, finder)


def _end_of_fault(completion: Completion, violation: Violation) -> int:
    """The index of the last token of the value that failed: varying the rest would not help."""
    pointer = violation.pointer
    while pointer and pointer not in completion.fields:
        pointer = parent_of(pointer)
    last = completion.fields[pointer].tokens[-1] if pointer else None
    tokens = completion.tokens
    return next((index for index, token in enumerate(tokens) if token is last), len(tokens))

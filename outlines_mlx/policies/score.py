"""The likelihood of a given text."""

import dataclasses
from typing import Any

from ..chat.joining import join
from ..chat.prompts import Prompt, PromptEncoder
from ..constraints.constraint import Language, Violation
from ..engine.protocol import ForwardRequest, LogitsQuery, Policy
from ..errors import ConstraintError, PromptError
from ..options import TextLike, is_integer
from ..results import Completion, Token
from ..tokens.speller import Speller
from ..tokens.vocabulary import Mask
from .context import RequestContext


def score(ctx: RequestContext, text: TextLike) -> Policy[Completion]:
    """`text` as the answer to the prompt, or as a document if that has no tokens."""
    encoder, context = ctx.encoder, ctx.prompt.tokens
    given: Any = text.tolist() if hasattr(text, "tolist") else text
    is_ids = isinstance(given, list | tuple) and all(map(is_integer, given[:1]))
    if not (is_ids or isinstance(given, str)):
        raise PromptError(f"only text or token ids can be scored, not {given!r:.60}")
    if not given and not (ctx.options.end and context):
        raise PromptError("the text to score is empty")
    if not context and (ctx.options.chat or ctx.options.template_kwargs):
        other = "chat=True" if ctx.options.chat else "template_kwargs"
        raise ValueError(f"a text without a prompt is scored raw, so it excludes {other}")

    if is_ids:
        tokens, overlap = encoder.check_ids(given), 0
    elif context:
        context, (path,), overlap = join(ctx.vocabulary, ctx.prompt, [given])
        tokens = list(path)
    else:
        context, tokens, overlap = _split_document(encoder, given)
        ctx = dataclasses.replace(ctx, prompt=Prompt(context))
    bos = encoder.start if (context + tokens)[:1] == encoder.start else []
    return (yield from _score_windows(ctx, context, tokens, overlap, bos))


def score_record(ctx: RequestContext, text: TextLike, language: Language) -> Policy[Completion]:
    """As `score`, with the fields of a record that something else wrote.

    No mask is applied, so any order of keys and any spacing will do, and a quote may be invented.
    """
    scored = yield from score(ctx, text)
    try:
        value = (language.parse_foreign or language.parse)(scored.text.strip())
    except Violation as violation:
        raise ConstraintError(f"the record is not valid under output_type: {violation}") from None
    is_json, is_quote = language.has_fields(scored.text.strip()), language.is_quote
    return dataclasses.replace(
        scored, _value=value, _source=ctx.source, _is_json=is_json, _is_quote=is_quote
    )


def _split_document(encoder: PromptEncoder, text: str) -> tuple[list[int], list[int], int]:
    """The BOS that the tokenizer adds, the text's tokens, and 1 if it adds a space before them."""
    tokens, bos = encoder.encode_raw(text), encoder.start
    if text.encode().startswith(encoder.vocabulary.decode(bos)):
        bos = []
    tokens = tokens[len(bos) :]
    spelt, wanted = encoder.vocabulary.decode(tokens), text.encode()
    added = len(spelt) - len(spelt.lstrip(b" ")) > len(wanted) - len(wanted.lstrip(b" "))
    return bos, tokens, int(added)


def _score_windows(
    ctx: RequestContext, context: list[int], given: list[int], overlap: int, bos: list[int]
) -> Policy[Completion]:
    """Score `given` after `context`. Its first `overlap` bytes are not part of the text.

    A text longer than the context is scored in windows that start `stride` tokens apart, each led
    by `bos`. A token is scored in the first window that holds it.
    """
    vocabulary, options = ctx.vocabulary, ctx.options
    tokens = context + given
    size = ctx.encoder.context_length or len(tokens) + 1
    stride = options.stride or max(1, size // 2)

    speller = Speller(skip=overlap)
    if not context:
        spelling = vocabulary.spellings[given[0]]
        speller.add(Token(given[0], spelling, "", 0, None, None, None, None, False, ()))

    def mask() -> Mask | None:
        return vocabulary.free_mask

    end = None
    done, last = max(len(context), 1), len(tokens) + (1 if options.end else 0)
    begin = 0
    while done < last:
        start = min(begin, done - 1)  # Even with no overlap, a token needs one before it.
        stop = min(start + size, last) if size > 1 else done + 1
        places = range(done, stop)
        window = tokens[start : stop - 1]
        if start and done - start > len(bos):
            window[: len(bos)] = bos
        scored = [tokens[at : at + 1] or vocabulary.end_tokens for at in places]
        queries = [
            LogitsQuery(at - start, (), own, mask, options.top_logprobs)
            for at, own in zip(places, scored, strict=True)
        ]
        results = (yield ForwardRequest(window, queries)) if queries else []
        for at, result in zip(places, results, strict=True):
            if at < len(tokens):
                speller.add(ctx.describe(tokens[at], result))
            else:
                end = ctx.describe_end(result)
        done, begin = max(done, stop), start + stride
    return ctx.completion(speller, end)

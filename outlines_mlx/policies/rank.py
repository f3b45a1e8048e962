"""Ranking choices by the likelihood of each whole candidate."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from ..chat.joining import join
from ..constraints.constraint import Language
from ..engine.protocol import NODES_KEPT, Policy
from ..results import Candidate, Completion, Ranking
from ..results.logspace import log_sum, softmax
from ..tokens.speller import Speller
from .context import RequestContext
from .priors import prior_scores
from .scorer import CandidateScorer

# About as many nodes cost as much as one more pass, so smaller trees are scored whole.
_SMALL_TREE = 24


def rank(ctx: RequestContext, language: Language, k: int | None = None) -> Policy[Ranking]:
    """The best `k` of the language's choices, or all. `options.prior` is a mapping or None."""
    options, texts = ctx.options, list(language.choices)
    context, paths, overlap = join(ctx.vocabulary, ctx.prompt, texts)
    longest = len(context) + max(map(len, paths))
    ctx.encoder.check_fits("the prompt with its longest choice", longest)
    end = (ctx.prompt.is_chat or "" in texts) if options.end is None else options.end
    if "" in texts and not end:
        raise ValueError("an empty choice is nothing but the end token, so it needs end=True")
    path_of = dict(zip(texts, paths, strict=True))
    scorer = CandidateScorer(ctx, {text: [path] for text, path in path_of.items()}, True, end)
    prior = options.prior if isinstance(options.prior, Mapping) else None
    priors = dict(zip(texts, prior_scores(prior, language.choices), strict=True))
    sizes = {text: _size(text, len(path) + int(end), options.by) for text, path in path_of.items()}

    def score(text: str) -> float:
        return scorer.logprob(text) / sizes[text] - priors[text]

    k = min(k or len(texts), len(texts))
    nodes = scorer.nodes_for(texts)
    if k == len(texts) or len(nodes) <= _SMALL_TREE:
        scorer.add_results((yield scorer.forward(context, nodes)))
    else:
        yield from _score_until_decided(scorer, context, score, k)

    scores = {text: score(text) for text in texts if not scorer.unscored(text)}
    shares = dict(zip(scores, softmax(list(scores.values())), strict=True))
    best = sorted(scores, key=lambda text: -scores[text])[:k]
    candidates = []
    for text in best:
        path, value = path_of[text], language.choices[text]
        completion = ctx.completion(
            scorer.spell(path, overlap),
            ctx.describe_end(scorer.result_after(path)) if end else None,
            _value=value,
            language=language,
        )
        share = shares[text] if k == len(texts) else None
        candidates.append(
            Candidate(value, text, completion.logprob, scores[text], share, completion)
        )
    coverage = min(1.0, math.exp(log_sum(map(scorer.logprob, best))))
    return Ranking(tuple(candidates), coverage, exact=True)


def _size(text: str, tokens: int, by: str) -> int:
    """What a candidate's log-probability is divided by."""
    return {"sum": 1, "token_mean": tokens, "byte_mean": len(text.encode()) or 1}[by]


def _score_until_decided(
    scorer: CandidateScorer[str], context: list[int], bound: Callable[[str], float], k: int
) -> Policy[None]:
    """Branch and bound: finish the likeliest few for a threshold, and advance what can beat it."""
    finished: list[float] = []
    running = list(scorer.paths)
    nodes, stride = {0}, 1
    while True:
        scorer.add_results((yield scorer.forward(context, nodes, keep=NODES_KEPT + scorer.depth)))
        left = {text: scorer.unscored(text) for text in running}
        bounds = {text: bound(text) for text in running}
        finished = sorted([*finished, *(bounds[it] for it in running if not left[it])])[-k:]
        threshold = finished[0] if len(finished) == k else -math.inf
        running = [text for text in running if left[text] and bounds[text] >= threshold]
        if not running:
            return
        running.sort(key=lambda text: -bounds[text])
        nodes = {node for text in running[:k] for node in left[text]}
        for text in running[k:]:
            if len(nodes) >= _SMALL_TREE * stride:
                break
            nodes.update(left[text][:stride])
        stride += len(finished) == k


def choose(ctx: RequestContext, language: Language) -> Policy[Completion]:
    options = ctx.options
    is_field = options.ranks_fields and language.is_json
    needs_all = options.temperature or options.sampler or options.logit_bias or is_field
    ranking = yield from rank(ctx, language, k=None if needs_all else 1)
    return pick(ctx, ranking, language)


def pick(ctx: RequestContext, ranking: Ranking, language: Language) -> Completion:
    """Sample from a ranking, and apply the limits on length that generation has."""
    options = ctx.options
    # By text, so that rounding which swaps two neighbours does not change a seeded sample.
    candidates = sorted(ranking, key=lambda each: each.text) if options.temperature else ranking
    scores = [
        each.score + ctx.logit_bias_of(token.id for token in each.completion.tokens)
        for each in candidates
    ]
    whole = candidates[ctx.sample_candidate(scores, "choice")].completion

    too_long = len(whole.tokens) > options.max_tokens
    kept = whole.tokens[: options.max_tokens if options.on_limit == "stop" else None]
    overlap = sum(len(token.bytes) for token in whole.tokens) - len(whole.text.encode())
    speller = Speller(options.stop_at, skip=overlap)
    for token in kept:
        speller.add(token)
    if speller.text != whole.text:
        whole = ctx.completion(speller, None, finish_reason="length", truncated=True, _value=None)
    elif too_long:
        whole = dataclasses.replace(whole, finish_reason="length")
    if ctx.streams:
        ctx.progress.stream.extend(whole.tokens)
    if options.ranks_fields and language.is_json:
        return dataclasses.replace(whole, _field_rankings={"": ranking})
    return whole

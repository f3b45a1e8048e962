"""Ranking choices by the likelihood of each whole candidate."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ..chat.joining import join
from ..constraints.constraint import Language
from ..engine.protocol import NODES_KEPT, Policy
from ..results import Candidate, Completion, Ranking
from ..results.logspace import log_sum, softmax
from ..tokens.speller import Speller
from .path_tree import PathTree, extensions, less_running_on
from .priors import prior_scores
from .task import Task

# About as many nodes cost as much as one more pass, so smaller trees are read whole.
_SMALL_TREE = 24


def rank(task: Task, language: Language, k: int | None = None) -> Policy[Ranking]:
    """The best `k` of the language's choices, or all. `options.prior` is a mapping or None."""
    contest = _Contest(task, language.choices)
    everyone = range(len(contest.paths))
    k = min(k or len(everyone), len(everyone))
    nodes = {node for index in everyone for node in contest.unread(index)}
    if k == len(everyone) or len(nodes) <= _SMALL_TREE:
        yield from contest.read(nodes, is_last=True)
    else:
        yield from _read_until_decided(contest, k)

    scores = {index: contest.score(index) for index in everyone if not contest.unread(index)}
    shares: list[Any] = softmax(list(scores.values()))
    if k < len(everyone):
        shares = [None] * len(everyone)
    best = sorted(scores, key=lambda index: -scores[index])[:k]
    candidates = []
    for index in best:
        path, text = contest.paths[index], contest.texts[index]
        value = language.choices[text]
        completion = task.completion(
            contest.tree.spell(path, contest.overlap),
            task.describe_end(contest.tree.reading_after(path)) if contest.end else None,
            _value=value,
            language=language,
        )
        logprob = completion.logprob
        candidates.append(Candidate(value, text, logprob, scores[index], shares[index], completion))
    coverage = min(1.0, math.exp(log_sum(map(contest.own_logprob, best))))
    return Ranking(tuple(candidates), coverage, exact=True)


class _Contest:
    def __init__(self, task: Task, choices: Mapping[str, Any]) -> None:
        self.texts = list(choices)
        self._context, self.paths, self.overlap = join(task.vocabulary, task.prompt, self.texts)
        longest = len(self._context) + max(map(len, self.paths))
        task.encoder.check_fits("the prompt with its longest choice", longest)
        end = task.options.end
        self.end = (task.prompt.is_chat or "" in choices) if end is None else end
        if "" in choices and not self.end:
            raise ValueError("an empty choice is nothing but the end token, so it needs end=True")
        self.tree = PathTree(task, self.paths)
        prior = task.options.prior
        self._priors = prior_scores(prior if isinstance(prior, Mapping) else None, choices)
        self._sizes = [
            {"sum": 1, "token_mean": len(path) + self.end, "byte_mean": len(text.encode()) or 1}[
                task.options.by
            ]
            for text, path in zip(self.texts, self.paths, strict=True)
        ]
        # Without an end token, a choice's likelihood includes that of the choices it begins.
        self._longer = {} if self.end else extensions(self.paths)

    def unread(self, index: int) -> list[int]:
        """The nodes that the choice's score still needs, nearest first."""
        paths = [self.paths[index], *self._longer.get(self.paths[index], ())]
        return [node for path in paths for node in self.tree.unread(path, self.end)]

    def read(self, nodes: set[int], is_last: bool = False) -> Policy[None]:
        ordered, keep = sorted(nodes), 0 if is_last else NODES_KEPT + self.tree.depth
        self.tree.absorb(ordered, (yield self.tree.move(self._context, ordered, keep=keep)))

    def own_logprob(self, index: int) -> float:
        path = self.paths[index]
        logprob = self.tree.logprob(path, self.end)
        if path not in self._longer or self.unread(index):
            return logprob
        return less_running_on(logprob, (self.tree.logprob(it, False) for it in self._longer[path]))

    def score(self, index: int) -> float:
        """An upper bound while any of the choice's nodes is unread."""
        return self.own_logprob(index) / self._sizes[index] - self._priors[index]


def _read_until_decided(contest: _Contest, k: int) -> Policy[None]:
    """Finish the likeliest few to set a bar, and advance the others while they can clear it."""
    yield from contest.read({0})
    finished: list[float] = []
    running = list(range(len(contest.paths)))
    stride = 1
    while True:
        unread = {index: contest.unread(index) for index in running}
        bounds = {index: contest.score(index) for index in running}
        finished = sorted([*finished, *(bounds[i] for i in running if not unread[i])])[-k:]
        bar = finished[0] if len(finished) == k else -math.inf
        running = [index for index in running if unread[index] and bounds[index] >= bar]
        if not running:
            return
        running.sort(key=lambda index: -bounds[index])
        nodes = {node for index in running[:k] for node in unread[index]}
        for index in running[k:]:
            if len(nodes) >= _SMALL_TREE * stride:
                break
            nodes.update(unread[index][:stride])
        yield from contest.read(nodes)
        stride += len(finished) == k


def choose(task: Task, language: Language) -> Policy[Completion]:
    options = task.options
    is_field = options.ranks_fields and language.is_json
    needs_all = options.temperature or options.sampler or options.logit_bias or is_field
    ranking = yield from rank(task, language, k=None if needs_all else 1)
    picked = pick(task, ranking)
    return dataclasses.replace(picked, _field_rankings={"": ranking}) if is_field else picked


def pick(task: Task, ranking: Ranking) -> Completion:
    """Draw from a ranking, and apply the limits on length that generation has."""
    options = task.options
    # By text, so that rounding which swaps two neighbours does not change a seeded draw.
    candidates = sorted(ranking, key=lambda each: each.text) if options.temperature else ranking
    scores = [
        each.score + task.steering(token.id for token in each.completion.tokens)
        for each in candidates
    ]
    whole = candidates[task.draw(scores, "choice")].completion

    too_long = len(whole.tokens) > options.max_tokens
    kept = whole.tokens[: options.max_tokens if options.on_limit == "stop" else None]
    overlap = sum(len(token.bytes) for token in whole.tokens) - len(whole.text.encode())
    speller = Speller(options.stop_at, skip=overlap)
    for token in kept:
        speller.add(token)
    if speller.text != whole.text:
        whole = task.completion(speller, None, finish_reason="length", truncated=True, _value=None)
    elif too_long:
        whole = dataclasses.replace(whole, finish_reason="length")
    if task.streams:
        task.progress.stream.extend(whole.tokens)
    return whole

"""From the arguments of a call to policies that the loop can start."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from .constraints.constraint import Language
from .engine.protocol import Policy, Progress, Request
from .errors import PromptError
from .options import Options, is_integer
from .policies.generate import generate
from .policies.priors import prior_scores
from .policies.rank import rank
from .policies.score import score
from .policies.search import search
from .policies.task import Task
from .policies.thinking import think
from .results import Completion, Ranking
from .text.joining import join
from .text.prompts import Prompt, PromptEncoder
from .text.vocabulary import Vocabulary


class Requests:
    """Nothing is tokenised until a job starts, so a bad prompt fails its own row alone."""

    def __init__(
        self, vocabulary: Vocabulary, prompts: PromptEncoder, context_length: int | None
    ) -> None:
        self.vocabulary = vocabulary
        self.prompts = prompts
        self._context_length = context_length

    def check(self, language: Language | None, options: Options) -> None:
        """Refuse options that this model, or this kind of output, cannot honour."""
        if options.thinking is not None and not self.prompts.think:
            raise ValueError("thinking needs a model with think tokens, and this one has none")
        if options.stride and self._context_length and options.stride > self._context_length:
            raise ValueError(f"stride must be at most the context length, {self._context_length:,}")
        for token in options.logit_bias:
            if token >= self.vocabulary.width:
                raise ValueError(
                    f"logit_bias names token {token}, but ids end at {self.vocabulary.width - 1}"
                )
        is_choice = bool(language and language.choices)
        if not is_choice and (options.end, options.by, options.prior) != (None, "sum", None):
            raise ValueError("end, by and prior apply to choices only")
        if options.rank_fields and not (language and language.is_json):
            raise ValueError("rank_fields applies to JSON output types only")
        if options.logits_processors and (is_choice or options.rank_fields):
            raise ValueError(
                "logits_processors work token by token, so they cannot steer a ranking of whole "
                "choices; use logit_bias or prior"
            )
        if language and isinstance(options.prior, Mapping):
            prior_scores(options.prior, language.choices)

    def complete(
        self,
        prompt: Any,
        language: Language | None,
        options: Options,
        sample: int = 0,
        streams: bool = False,
    ) -> Request:
        def start(progress: Progress) -> Policy[Completion]:
            task = self.task(prompt, options, progress, constrained=language is not None)
            task = dataclasses.replace(task, sample=sample, streams=streams)
            return (yield from generate(task, language))

        return start

    def rank(self, prompt: Any, language: Language, options: Options) -> Request:
        def start(progress: Progress) -> Policy[Ranking]:
            task = yield from think(self.task(prompt, options, progress))
            return (yield from rank(task, language, options.k))

        return start

    def search(self, prompt: Any, language: Language, options: Options, k: int) -> Request:
        def start(progress: Progress) -> Policy[Ranking]:
            task = yield from think(self.task(prompt, options, progress))
            return (yield from search(task, language, k))

        return start

    def score(self, text: Any, prompt: Any, options: Options) -> Request:
        def start(progress: Progress) -> Policy[Completion]:
            given = text.tolist() if hasattr(text, "tolist") else text
            is_ids = isinstance(given, list | tuple) and all(map(is_integer, given[:1]))
            if not (is_ids or isinstance(given, str)):
                raise PromptError(f"only text or token ids can be scored, not {given!r:.60}")
            if not given and not (options.end and prompt is not None):
                raise PromptError("the text to score is empty")
            if prompt is None and options.chat:
                raise ValueError("a text without a prompt is scored raw, so it excludes chat=True")

            before = Prompt([]) if prompt is None else prompt
            task = self.task(before, options, progress, constrained=False)
            context, overlap = task.prompt.tokens, 0
            if is_ids:
                tokens = self.prompts.check_ids(given)
            elif prompt is None:
                context, tokens, overlap = self._split_raw(given)
                task = dataclasses.replace(task, prompt=Prompt(context))
            else:
                context, (path,), overlap = join(self.vocabulary, task.prompt, [given])
                tokens = list(path)
            bos = self.prompts.start if (context + tokens)[:1] == self.prompts.start else []
            return (yield from score(task, context, tokens, overlap, bos))

        return start

    def _split_raw(self, text: str) -> tuple[list[int], list[int], int]:
        """A document as the BOS that it was given, its tokens, and the space that it was given."""
        tokens = self.prompts.encode_raw(text)
        bos = self.prompts.start
        if text.encode().startswith(self.vocabulary.decode(bos)):
            bos = []
        tokens = tokens[len(bos) :]
        spelt, wanted = self.vocabulary.decode(tokens), text.encode()
        added = len(spelt) - len(spelt.lstrip(b" ")) > len(wanted) - len(wanted.lstrip(b" "))
        return bos, tokens, int(added)

    def task(
        self, prompt: Any, options: Options, progress: Progress, constrained: bool = True
    ) -> Task:
        if not isinstance(prompt, Prompt):
            thinking = options.thinking is not None
            prompt = self.prompts.encode(prompt, options.chat, thinking, constrained)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        think = self.prompts.think
        task = Task(self.vocabulary, self._context_length, think, prompt, options, progress, seed)
        task.check_fits("the prompt", len(prompt.tokens))
        return task

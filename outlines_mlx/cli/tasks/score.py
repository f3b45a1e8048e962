"""`score`: the likelihood of given texts, and of the corpus that they make."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...options import ScoreOptions
from ...results import Completion
from ...results.corpus import Corpus
from .base import Item, Task


class Score(Task):
    accepted = ScoreOptions

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.settings |= {"prompt": args.prompt, "prompt_column": args.prompt_column}

    @property
    def takes_prompts(self) -> bool:
        return self.args.prompt is not None or self.args.prompt_column is not None

    def run(self, items: Sequence[Item]) -> Iterator[Completion | Exception]:
        texts = [item.text for item in items]
        prompts = [self.prompt(item.prompt or self.args.prompt) for item in items]
        return self.model.iter_score(texts, prompts=prompts, return_errors=True, **self.options)

    @property
    def columns(self) -> list[str]:
        return list(_figures(Corpus()))

    def cells(self, result: Completion, row: Mapping[str, Any]) -> dict[str, Any]:
        corpus = Corpus()
        corpus.add(result)
        return _figures(corpus)

    def amounts(self, cells: Mapping[str, Any]) -> dict[str, float]:
        return {name: float(cells[name]) for name in ("logprob", "tokens", "bytes")}

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        return _figures(Corpus(totals["logprob"], int(totals["tokens"]), int(totals["bytes"])))


def _figures(corpus: Corpus) -> dict[str, Any]:
    return {
        "logprob": corpus.logprob,
        "tokens": corpus.tokens,
        "bytes": corpus.bytes,
        "perplexity": corpus.perplexity if corpus.tokens else None,
        "bits_per_byte": corpus.bits_per_byte if corpus.bytes > 0 else None,
    }

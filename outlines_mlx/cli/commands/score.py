"""`score`: the likelihood of given texts, and of the corpus that they make."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...options import ScoreOptions
from ...results import Completion
from ...results.corpus import Corpus
from ..display import Screen, print_figures
from ..errors import CommandError
from ..readers.records import Cells
from ..readers.small_files import read_schema
from .base import Command, Query
from .fields import FieldColumns

if TYPE_CHECKING:
    from ...tasks import Task


class ScoreCommand(Command):
    accepted = ScoreOptions

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.settings |= {"prompt": args.prompt, "prompt_column": args.prompt_column}
        self.takes_prompts = args.prompt is not None or args.prompt_column is not None
        self._schema = args.schema and read_schema(args.schema)
        own = list(_figures(Corpus()))
        self._fields = FieldColumns(self._schema, ["spans"], own)
        self.columns = [*own, *self._fields.names, *self._fields.last]

    def query(self, given: Query) -> Query:
        text, prompt = given.text, given.prompt or self.args.prompt
        if isinstance(text, list):
            if prompt or len(text) < 2 or text[-1].get("role") != "assistant":
                raise CommandError(
                    "to be scored, a chat must hold the prompt and end in the answer"
                )
            text, prompt = text[-1].get("content", ""), text[:-1]
        return Query(text, prompt and self._prompt(prompt, given.images), given.source)

    def build(self, options: dict[str, Any]) -> Task[Completion]:
        from ...tasks import Score

        return Score(self.model, self._schema, **options)

    def render(self, query: Query) -> str:
        if query.prompt is None:
            return self.model.render(query.text, chat=False)
        return super().render(Query(query.prompt)) + str(query.text)

    def show(self, result: Completion, screen: Screen | None) -> None:
        if screen:
            screen.tokens(result.tokens)
            print()
        print_figures(self.cells(result, {}))

    def cells(self, result: Completion, row: Cells) -> Cells:
        corpus = Corpus()
        corpus.add(result)
        return _figures(corpus) | self._fields.cells(result, {})

    def summarise(self, rows: Iterable[Cells]) -> dict[str, float | None]:
        corpus = Corpus()
        for cells in rows:
            corpus.logprob += float(cells["logprob"])
            corpus.tokens += int(cells["tokens"])
            corpus.bytes += int(cells["bytes"])
        return _figures(corpus)


def _figures(corpus: Corpus) -> dict[str, float | None]:
    return {
        "logprob": corpus.logprob,
        "tokens": corpus.tokens,
        "bytes": corpus.bytes,
        "perplexity": corpus.perplexity if corpus.tokens else None,
        "bits_per_byte": corpus.bits_per_byte if corpus.bytes > 0 else None,
    }

"""The `Extractor` that `Model.fit` gives for a schema, and its file."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..batches import collect, lazily, only, rows_of
from ..calibration import Calibration, Drift, Report, stored
from ..engine.protocol import Policy, Progress
from ..engine.worker import PAUSE
from ..origins import Settings, difference
from ..policies.extract import ExtractionWording, Source
from ..results import Extraction
from ..results.decision import digest
from ..running import arun, run
from ..runtime import Runtime
from ..tasks import Extract
from ..tasks.extract import DocumentLike
from .reranking import Weights, reranked


class RerankedExtract(Extract):
    def __init__(self, model: Runtime, output_type: Any, weights: Weights, **options: Any) -> None:
        super().__init__(model, output_type, **options)
        self.weights = weights

    @property
    def settings(self) -> Settings:
        return super().settings | {"cues": digest(self.weights)}

    def policy(self, source: Source, progress: Progress, /) -> Policy[Extraction]:
        result = yield from super().policy(source, progress)
        if source.document.scans or not self.weights:  # A scan's text has no words around a value.
            return result
        if len(source.windows) > 1:
            yield PAUSE
        return reranked(result, self.weights, self.record_type, source.document)


class FittedExtract(RerankedExtract):
    calibration: Calibration

    def policy(self, source: Source, progress: Progress, /) -> Policy[Extraction]:
        return self.calibration.apply((yield from super().policy(source, progress)))


class Extractor:
    """Extracts the records that it was fitted on, and says which values are safe to act on."""

    def __init__(self, task: FittedExtract, texts: Mapping[int, str]) -> None:
        self._task, self._texts = task, texts

    @property
    def examples(self) -> list[tuple[str, Any]]:
        """The texts and records that the model is shown."""
        return list(self._task.examples)

    @property
    def max_error(self) -> float:
        return self._task.calibration.max_error

    @property
    def report(self) -> Report:
        """How it did on the rows that certified it."""
        return dataclasses.replace(self._task.calibration.report, _texts=self._texts)

    @property
    def notes(self) -> list[str]:
        """Where nothing is accepted: why, and what would help."""
        return self._task.calibration.notes

    def drift(self) -> Drift:
        """A new watch over a job: `add` each result to it, and read its `notice`."""
        return self._task.calibration.drift()

    def extract(self, document: DocumentLike) -> Extraction:
        return only(run(self._task, [document]))

    def extract_batch(
        self, documents: Iterable[DocumentLike], *, return_errors: bool = False
    ) -> list[Extraction]:
        """`extract` for each document, with errors as in `Model.complete_batch`."""
        documents = list(rows_of(documents))
        return collect(run(self._task, documents), len(documents), return_errors)

    def iter_extract(
        self, documents: Iterable[DocumentLike], *, return_errors: bool = False
    ) -> Iterator[Extraction]:
        """`extract_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(run(self._task, documents), return_errors)

    async def aextract(self, document: DocumentLike) -> Extraction:
        """`extract`, without blocking the event loop. Concurrent calls share passes."""
        return await arun(self._task, document)

    def save(self, path: stored.PathLike) -> None:
        """As JSON, for `Model.load_extractor`. It holds its `examples`, and the cues' words."""
        task = self._task
        options = {
            "instructions": task.instructions,
            "examples": task.examples,
            "day_first": task.day_first,
            "window": task.window,
            "wording": dataclasses.asdict(task.wording),
            "chat": task.options.chat,
            "template_kwargs": task.options.template_kwargs or None,
        }
        content = {
            "schema": task.record_type.schema,
            "options": options,
            "weights": task.weights,
            "calibration": task.calibration._to_dict(),
        }
        stored.save(path, "extractor", content)

    def __repr__(self) -> str:
        promise = repr(self._task.calibration).removeprefix("Calibration(")
        cues = f"cues for {', '.join(self._task.weights)}, " if self._task.weights else ""
        return f"Extractor({len(self.examples)} examples, {cues}{promise}"


def load_extractor(model: Runtime, path: stored.PathLike, output_type: Any = None) -> Extractor:
    with stored.opened(path, "extractor") as content:
        calibration = Calibration._from_dict(content["calibration"])
        schema, options = content["schema"], content["options"]
        weights = {at: dict(own) for at, own in content["weights"].items()}
        options["wording"] = ExtractionWording(**options["wording"])
    task = FittedExtract(model, schema if output_type is None else output_type, weights, **options)
    if other := difference(calibration._made_with, task.origin):
        raise ValueError(f"{path} was fitted with another {other}; use the same, or fit it again")
    task.calibration = calibration
    return Extractor(task, {})

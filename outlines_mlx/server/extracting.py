"""`/v1/extract`: a record from a text or an uploaded file. No path or address is ever opened."""

import base64
import functools
from typing import Any

from pydantic import Field

from ..documents import Document, parse_document
from ..origins import difference
from ..results import Extraction
from ..tasks import Extract
from .backend import Backend
from .bodies import Body
from .errors import ApiError, blaming
from .figures import Json

_MOST_EXAMPLES = 64
_FOR_A_SCHEMA = ("instructions", "examples", "day_first", "window")


class Upload(Body):
    """As OpenAI's file parts have it."""

    file_data: str
    filename: str = Field("the file", max_length=255)

    def document(self, skip_scans: bool) -> Document:
        is_url = self.file_data.startswith("data:")
        encoded = self.file_data.partition(";base64,")[2] if is_url else self.file_data
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            message = "file.file_data must be the file's bytes in base64, or a data URL of them"
            raise ApiError(message, "file.file_data") from None
        return parse_document(data, self.filename, skip_scans=skip_scans)


class Example(Body):
    text: str
    record: Any


class ExtractBody(Body):
    model: str | None = None
    text: str | None = None
    file: Upload | None = None
    skip_scans: bool = False
    definition: dict[str, Any] | None = Field(None, alias="schema")
    instructions: str | None = None
    examples: list[Example] | None = Field(None, max_length=_MOST_EXAMPLES)
    day_first: bool | None = None
    window: int | None = Field(None, ge=16)

    @property
    def picture_count(self) -> int:
        """A file may be a scan, and so takes the room of one picture."""
        return int(self.file is not None)


class ExtractionReply:
    """Making one reads the file and tokenises it. Then run its `requests`."""

    def __init__(self, backend: Backend, body: ExtractBody) -> None:
        if (body.text is None) == (body.file is None):
            raise ApiError("send either text or file", "text")
        if body.skip_scans and not body.file:
            raise ApiError("skip_scans is for a file", "skip_scans")
        self._name, task = backend.name, _task(backend, body)
        with blaming("file" if body.file else "text"):
            document = body.file.document(body.skip_scans) if body.file else body.text or ""
            self.requests = [functools.partial(task.policy, task.encode(document))]
        # As on the other routes, a calibration leaves alone what it was not made for.
        served = backend.learnt.calibration
        is_for_it = served and "words" in served._made_with and body.definition is not None
        fits = is_for_it and served and not difference(served._made_with, task.origin)
        self._calibration = served if fits else None

    def whole(self, result: Extraction) -> Json:
        final = self._calibration.apply(result) if self._calibration else result
        return {"model": self._name, **final.to_dict()}


def _task(backend: Backend, body: ExtractBody) -> Extract:
    options = {name: getattr(body, name) for name in _FOR_A_SCHEMA}
    if body.definition is not None:
        options["examples"] = [(each.text, each.record) for each in body.examples or ()]
        with blaming("schema"):
            return Extract(backend.model, body.definition, **options)
    if not backend.extractor:
        raise ApiError("schema is needed, since the server has no --extractor", "schema")
    if given := [name for name, value in options.items() if value is not None]:
        raise ApiError(f"{given[0]} needs a schema; the served extractor has its own", given[0])
    return backend.extractor._task

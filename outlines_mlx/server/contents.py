"""The content of a message: text, or texts and pictures. These stay encoded until admitted."""

import itertools
import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import PlainValidator

from .figures import Json


def _checked(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a valid string")
    return content


# A list is in the library's form, and has at least one picture.
Content = Annotated[str | list[Any], PlainValidator(_checked)]


def picture(part: Json) -> Json:
    """From a part of a chat, or of an item. Its `detail` is the processor's business."""
    given = part.get("image_url")
    if not isinstance(url := given.get("url") if isinstance(given, dict) else given, str):
        raise ValueError("a picture needs a data URL as its image_url")
    return {"type": "image_url", "image_url": url}


def hosted_step(step: Json) -> str:
    """What a tool that another server hosts was asked or gave, as text for an earlier answer."""

    def readable(data: Any) -> Any:
        if not isinstance(data, dict):
            return list(map(readable, data)) if isinstance(data, list) else data
        return {key: readable(it) for key, it in data.items() if not key.startswith("encrypted")}

    return json.dumps(readable(step), ensure_ascii=False)


def content_of(parts: list[str | Json], gap: str = "") -> str | list[str | Json]:
    """`gap` goes between texts."""
    merged: list[Any] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        merged += [gap.join(map(str, alike))] if is_text else alike
    return merged if count_pictures([merged]) else "".join(merged)


def without_pictures(content: str | list[str | Json]) -> str:
    parts = [content] if isinstance(content, str) else content
    return "\n".join(
        it if isinstance(it, str) else "[A picture that you cannot see.]" for it in parts
    )


def count_pictures(contents: Iterable[object]) -> int:
    return sum(isinstance(part, dict) for it in contents if isinstance(it, list) for part in it)

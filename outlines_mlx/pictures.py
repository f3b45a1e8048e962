"""Pictures in prompts. Among text, a picture is a mark that names it by its content.

So messages stay text on their way through templates, and only the tokeniser meets pictures again.
"""

from __future__ import annotations

import base64
import hashlib
import io
import math
import re
import secrets
import struct
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import PromptError

if TYPE_CHECKING:
    from PIL.Image import Image

# In one prompt.
MOST_PIXELS = 64_000_000
MOST_PICTURES = 16
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# A JPEG's further frames are previews and depth maps. Those of these formats would be lost.
_WITH_FRAMES = ("PNG", "WEBP", "GIF", "TIFF")
_KEYS_OF_A_PART = {"type", "image", "image_url", "detail"}
# No user's text can spell a mark, as it cannot know this.
_SECRET = f"picture{secrets.token_hex(8)}"
MARK = re.compile(f"({_SECRET}[0-9a-f]{{32}})")

_alive: weakref.WeakValueDictionary[str, Picture] = weakref.WeakValueDictionary()


class Picture:
    """Upright and in RGB, with white behind what was transparent."""

    def __init__(self, image: Image) -> None:
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise PromptError(
                f"the picture has {image.width:,} by {image.height:,} pixels, and the limit is "
                f"{MOST_PIXELS:,} in all; scale it down"
            )
        if image.mode == "F":
            raise PromptError("the picture's levels are floats, which have no white; convert it")
        try:
            image.load()
            self.image = _in_rgb(_upright(image))
        except Exception as error:  # Pillow's decoders raise errors of any kind.
            is_closed = getattr(image, "fp", True) is None and not str(error)
            fault = "was closed before it was read" if is_closed else f"is damaged: {error}"
            raise PromptError(f"the picture {fault}") from error
        content = hashlib.sha256(repr(self.image.size).encode())
        content.update(self.image.tobytes())
        self.mark = _SECRET + content.hexdigest()[:32]
        # A picture that is there twice is known through the first, which must then stay alive.
        self._first = _alive.setdefault(self.mark, self)
        if self._first is self:
            del self._first

    @classmethod
    def open(cls, file: Path | io.BytesIO) -> Picture:
        """The size is checked before any pixel is decoded."""
        try:
            from PIL import Image
        except ImportError:
            raise PromptError("for pictures, install the extra outlines-mlx[vision]") from None
        name = file if isinstance(file, Path) else getattr(file, "name", "the picture")
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.format in _WITH_FRAMES and getattr(image, "is_animated", False):
                    raise PromptError(f"{name} has several pages or frames; pass each as a picture")
                return cls(image)
        except Image.UnidentifiedImageError:
            raise PromptError(f"{name} is none of {', '.join(_FORMATS)}; convert it") from None
        except Image.DecompressionBombError:
            raise PromptError(f"{name} has over {MOST_PIXELS:,} pixels; scale it down") from None
        except PromptError:
            raise
        except Exception as error:  # As above, and those of the file system.
            reason = getattr(error, "strerror", None) or error
            raise PromptError(f"{name} cannot be read: {reason}") from None

    @classmethod
    def from_url(cls, url: str) -> Picture:
        head, _, data = url.partition(",")
        if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            raise PromptError(
                "a picture is never fetched from an address or a path; "
                "send its bytes, as in data:image/png;base64,..."
            )
        try:
            return cls.open(io.BytesIO(base64.b64decode(data)))
        except PromptError:
            raise
        except ValueError as error:
            raise PromptError(f"the picture's data is not base64: {error}") from None


def _upright(image: Image) -> Image:
    from PIL import ImageOps

    try:
        return ImageOps.exif_transpose(image)
    except (SyntaxError, struct.error):  # Damaged EXIF data leaves the pixels whole.
        return image


def _in_rgb(image: Image) -> Image:
    import numpy as np
    from PIL import Image

    if image.mode.startswith("I"):  # Scanners write 16 bits, which RGB would clip.
        levels = np.asarray(image)
        is_deep = image.mode != "I" or levels.max() > 255
        grey = np.clip(levels >> 8 if is_deep else levels, 0, 255).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class TextWithPictures(str):
    """Text with marks. It keeps their pictures alive."""

    pictures: list[Picture]


def without_marks(text: str, stand_in: str) -> str:
    return MARK.sub(lambda _: stand_in, text)


def text_only(content: str) -> str:
    """Without its pictures. A line break parts the texts on both sides of one."""
    return "\n".join(filter(None, MARK.split(content)[::2]))


def picture_of(mark: str) -> Picture:
    return _alive[mark]


def is_picture(part: object) -> bool:
    """Outlines' `Image`, one of Pillow's, or a part of a message that has the type of one."""
    if isinstance(part, Mapping):
        is_typed = part.get("type") in ("image", "image_url", "input_image")
        return is_typed and not part.keys().isdisjoint(("image", "image_url"))
    return isinstance(part, Picture) or hasattr(getattr(part, "image", part), "getexif")


def has_picture(given: object) -> bool:
    if isinstance(given, list | tuple):
        return any(map(is_picture, given))
    is_data = isinstance(given, Mapping) and not given.keys() <= _KEYS_OF_A_PART
    return not is_data and is_picture(given)


def joined(parts: Iterable[object], pictures: list[Picture]) -> str | None:
    """As one text, or None if a part is no text and no picture. Adds to a prompt's `pictures`."""
    texts = []
    for part in parts:
        if is_picture(part):
            if len(pictures) == MOST_PICTURES:
                raise PromptError(f"a prompt may have at most {MOST_PICTURES} pictures")
            pictures.append(_picture(part))
            texts.append(pictures[-1].mark)
            if sum(math.prod(each.image.size) for each in pictures) > MOST_PIXELS:
                raise PromptError(f"the pictures have over {MOST_PIXELS:,} pixels; scale them down")
        elif isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
            texts.append(text)
        else:
            return None
    if not pictures:
        return "".join(texts)
    whole = TextWithPictures("".join(texts))
    whole.pictures = pictures
    return whole


def _picture(part: object) -> Picture:
    while isinstance(part, Mapping):
        held = (part.get(key) for key in ("image_url", "image", "url"))
        part = next((each for each in held if each is not None), None)
    if isinstance(part, Path | io.BytesIO):  # No request over HTTP can hold one.
        return Picture.open(part)
    if isinstance(part, str):
        return Picture.from_url(part)
    if not is_picture(part):
        raise PromptError(f"a part of the type image holds no picture, but {part!r:.60}")
    image: Any = getattr(part, "image", part)
    return part if isinstance(part, Picture) else Picture(image)

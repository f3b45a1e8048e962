"""From pictures to the tokens that stand for them."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_vlm.utils import prepare_inputs
from PIL.Image import Image

from ..engine import device
from ..errors import LoadError, PromptError
from ..pictures import MARK, picture_of

# Any other input, such as cross-attention, would need a place in the KV cache that it has not.
_USABLE = {
    *("inputs_embeds", "per_layer_inputs", "position_ids", "rope_deltas"),
    *("visual_pos_masks", "deepstack_visual_embeds"),
}
_MAX_UNENCODED = 8


class Encoding(NamedTuple):
    embeddings: mx.array  # [patches, D]
    # What Qwen3-VL adds to the output of its first layers: [layers, patches, D].
    deepstack: mx.array | None


class ProcessedImage:
    """A picture as the model's processor cut it up. It is encoded once, at the latest when fed."""

    def __init__(self, model: Any, inputs: dict[str, Any], text: str, image_token: int) -> None:
        self.text = text  # What stands in the prompt in place of the template's placeholder.
        self._model, self._inputs = model, inputs
        self._encoding: Encoding | None = None
        self._places = np.flatnonzero(np.array(inputs["input_ids"][0]) == image_token)
        self.count = len(self._places)
        self.spans = _spans(model.language_model, self._places)
        # Under M-RoPE, patches are placed by row and column, and take fewer positions than slots.
        self.deltas = np.zeros((self.count, 3), np.int32)
        self.delta_after = 0
        if "image_grid_thw" in inputs and hasattr(model.language_model, "get_rope_index"):
            ids = inputs["input_ids"]
            positions, _ = model.language_model.get_rope_index(ids, inputs["image_grid_thw"])
            self.deltas = self._places[:, None] - np.array(positions)[:, 0, self._places].T
            self.delta_after = ids.shape[1] - 1 - int(positions.max())

    def encode(self) -> Encoding:
        if self._encoding is None:
            inputs = dict(self._inputs)
            inputs["mask"] = inputs.pop("attention_mask", None)
            features = self._model.get_input_embeddings(**inputs)
            if unusable := {n for n, it in vars(features).items() if it is not None} - _USABLE:
                raise PromptError(f"it needs {min(unusable)}, which the engine cannot supply")
            deepstack = features.deepstack_visual_embeds
            encoding = Encoding(
                features.inputs_embeds[0, mx.array(self._places)],
                None if deepstack is None or not len(deepstack) else mx.stack(list(deepstack)),
            )
            mx.eval([each for each in encoding if each is not None])
            self._encoding, self._inputs = encoding, {}
        return self._encoding


def _spans(language_model: Any, places: np.ndarray) -> list[tuple[int, int]]:
    """How far behind and ahead each patch sees. In Gemma, those of a run see one another."""
    config = getattr(language_model, "config", None)
    # Gemma 4's do so even past the sliding window, and Gemma 3's do not.
    sees_behind = getattr(config, "use_bidirectional_attention", None) == "vision"
    if not sees_behind and getattr(language_model, "bidirectional_image_token_id", None) is None:
        return [(0, 0)] * len(places)
    runs = map(len, np.split(places, np.flatnonzero(np.diff(places) > 1) + 1))
    return [(at if sees_behind else 0, run - 1 - at) for run in runs for at in range(run)]


class Patch(int):
    """The placeholder's id, but equal only to the same patch of the same picture.

    Pictures of one size have the same ids. This keeps the prefix cache, and rows that share a
    prefix, from taking one for another.
    """

    picture: ProcessedImage
    index: int
    delta_before: int  # The position delta of all the pictures before this one in its prompt.
    behind: int  # As in `Layout.spans`.
    ahead: int

    def _key(self) -> tuple[int, int, int]:
        return int(self), id(self.picture), self.index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patch) and self._key() == other._key()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return self._key() < (other._key() if isinstance(other, Patch) else (other,))

    def __gt__(self, other: int) -> bool:
        return self != other and not self < other

    __hash__ = int.__hash__


class Vision:
    """`check` is called before the first picture, and says why pictures must be refused, if so."""

    def __init__(
        self, model: Any, processor: Any, check: Callable[[Vision, str], str | None]
    ) -> None:
        self._model, self._processor, self._check = model, processor, check
        self._faults: dict[str, str | None] = {}  # By placeholder.
        self._tokenizer = getattr(processor, "tokenizer", processor)
        ids = (
            getattr(model.config, name, None) for name in ("image_token_index", "image_token_id")
        )
        if (token := next((each for each in ids if each is not None and each >= 0), None)) is None:
            raise LoadError("its configuration names no image token")
        self._token: int = token
        names = (getattr(processor, name, None) for name in ("boi_token", "image_token"))
        # What a chat template may write for a picture.
        self.placeholders = [str(getattr(name, "content", name)) for name in names if name]
        self.placeholders.append(self._tokenizer.convert_ids_to_tokens(token))
        # Qwen finds a picture by the token before its placeholder.
        start = getattr(model.config, "vision_start_token_id", None)
        self.lead: str = "" if start is None else self._tokenizer.convert_ids_to_tokens(start)
        # A picture is known for as long as a prompt or the prefix cache has its patches.
        self._processed = weakref.WeakValueDictionary[tuple[str, int], ProcessedImage]()
        self._recent: deque[ProcessedImage] = deque()

    def expand(self, text: str, placeholder: str) -> tuple[str, list[ProcessedImage]]:
        """`text` with the processor's tokens in place of its marks, and the pictures in order."""
        with device.locked():
            if placeholder not in self._faults:
                self._faults[placeholder] = self._check(self, placeholder)
        if fault := self._faults[placeholder]:
            name = self._model.config.model_type
            raise PromptError(f"pictures do not work on this model ({name}): {fault}")
        pieces = MARK.split(text)
        pictures = [self._process_cached(mark, placeholder) for mark in pieces[1::2]]
        pieces[1::2] = [each.text for each in pictures]
        return "".join(pieces), pictures

    def patched(self, tokens: list[int], pictures: list[ProcessedImage]) -> list[int]:
        places = [place for place, token in enumerate(tokens) if token == self._token]
        if len(places) != sum(each.count for each in pictures):
            raise PromptError("beside a picture, the text must not spell the model's image token")
        tokens, upcoming, delta = list(tokens), iter(places), 0
        for picture in pictures:
            for index, place in enumerate(itertools.islice(upcoming, picture.count)):
                tokens[place] = patch = Patch(self._token)
                patch.picture, patch.index, patch.delta_before = picture, index, delta
                patch.behind, patch.ahead = picture.spans[index]
            delta += picture.delta_after
        return tokens

    def has_blanks(self, tokens: list[int]) -> bool:
        """Whether there is an image token that stands for no picture."""
        return self._token in tokens  # A patch does not equal it.

    def _process_cached(self, mark: str, placeholder: str) -> ProcessedImage:
        with device.locked():
            key = mark, device.failures
            if (processed := self._processed.get(key)) is None:
                processed = self._processed[key] = self.process(picture_of(mark).image, placeholder)
                self._recent.append(processed)
            # Pixels take many times the memory of their embeddings, so few pictures may wait.
            if len(self._recent) > _MAX_UNENCODED and (
                old := weakref.ref(self._recent.popleft())()
            ):
                old.encode()
            return processed

    def process(self, image: Image, placeholder: str) -> ProcessedImage:
        try:
            inputs = prepare_inputs(self._processor, [image], prompts=self.lead + placeholder)
        except ValueError as error:
            raise PromptError(f"the model cannot take this picture: {error}") from error
        mx.eval([each for each in inputs.values() if isinstance(each, mx.array)])
        tokens = inputs["input_ids"][0].tolist()
        if tokens[0] == self._tokenizer.bos_token_id:  # Some processors add it, whatever is asked.
            del tokens[0]
        text = self._tokenizer.decode(tokens).removeprefix(self.lead)
        return ProcessedImage(self._model, inputs, text, self._token)

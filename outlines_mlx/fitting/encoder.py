"""A sentence encoder, run by mlx-vlm: one more feature that a head may read."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import mlx.core as mx
import numpy as np

from ..engine import device
from ..engine.engine import fingerprint
from ..engine.pooler import unit
from ..engine.protocol import Feature
from ..errors import LoadError, NumericalError, PromptError
from ..pictures import MARK

# It stands before the language model's first layer, so a head that reads nothing else runs none.
EMBEDDING = Feature(0, "mean")
_WINDOW = 512
_POSITIONS_A_PASS = 1024


class Encoder:
    """`name` is on the Hub, or a folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        try:
            from mlx_vlm.embedding_loader import load_embedding_model
            from mlx_vlm.models.pooling import read_pooling_config
            from mlx_vlm.utils import get_model_path
        except ImportError as error:
            raise ImportError(
                f"for an encoder, install the extra outlines-mlx[vision] ({error})"
            ) from error
        from transformers import AutoTokenizer

        self._waiting: list[tuple[str, list[np.ndarray]]] = []
        name = os.path.expanduser(name)
        self.name = os.path.abspath(name) if Path(name).is_dir() else name
        try:
            folder = get_model_path(self.name)
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            with device.locked():
                self._network = load_embedding_model(folder)
                if mx.default_device() == mx.cpu:  # Half precision is many times slower there.
                    self._network.set_dtype(mx.float32)
                mx.eval(self._network.parameters())
                self.digest = fingerprint(self._network)["model"]
            self._network.pooling_config = read_pooling_config(folder)
            self.embed(["A test."])
        except Exception as error:  # From the Hub, the disk, transformers or mlx-vlm.
            cause = " ".join(str(error).split())[:400]
            raise LoadError(f"cannot load {name!r} as a sentence encoder: {cause}") from error

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, D], of unit length. A long text is the mean of its windows, so none is cut."""
        for text in texts:
            _check(text)
        width = min(self._tokenizer.model_max_length, _WINDOW)
        with device.LOCK:  # A call changes the tokenizer's settings.
            split = self._tokenizer(
                list(texts), truncation=True, max_length=width, return_overflowing_tokens=True
            )
        windows, owners = split["input_ids"], np.array(split["overflow_to_sample_mapping"])
        passes = list(_passes(windows))
        vectors = np.concatenate([self._forward([windows[n] for n in own]) for own in passes])
        if not np.isfinite(vectors).all():
            raise NumericalError("the encoder's output holds NaN or infinity")
        sums = np.zeros((len(texts), vectors.shape[1]), np.float32)
        np.add.at(sums, owners[np.concatenate(passes)], vectors)
        return unit(sums)

    def embed_later(self, text: str) -> Callable[[], np.ndarray]:
        """The first call of such a function embeds all the texts that are waiting by then."""
        _check(text)
        found: list[np.ndarray] = []
        with device.LOCK:
            self._waiting.append((text, found))

        def embedding() -> np.ndarray:
            with device.LOCK:
                if not found:
                    # After a failure nothing is waiting, so each of those texts is tried alone.
                    others = [each for each in self._waiting if each[1] is not found]
                    due, self._waiting = [(text, found), *others], []
                    vectors = self.embed([each for each, _ in due])
                    for (_, own), vector in zip(due, vectors, strict=True):
                        own.append(vector)
            return found[0]

        return embedding

    def to_dict(self) -> dict[str, str]:
        return {"name": self.name, "digest": self.digest}

    @classmethod
    def from_dict(cls, stored: Mapping[str, str]) -> Self:
        encoder = cls(stored["name"])
        if encoder.digest != stored["digest"]:
            raise LoadError(f"the encoder {encoder.name!r} has changed since it was learnt from")
        return encoder

    def _forward(self, windows: Sequence[list[int]]) -> np.ndarray:
        """Each window's embedding, times its length."""
        lengths = np.array([len(each) for each in windows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self._tokenizer.pad_token_id or 0)
        tokens[mask] = np.concatenate(windows)
        with device.locked():
            output = self._network(mx.array(tokens), attention_mask=mx.array(mask.astype("i4")))
            return np.array(output.text_embeds.astype(mx.float32)) * lengths[:, None]


def _check(text: str) -> None:
    if MARK.search(text):
        raise PromptError("a sentence encoder reads no pictures")


def _passes(windows: Sequence[list[int]]) -> Iterator[list[int]]:
    """The places of the windows, with those of like length together."""
    order = sorted(range(len(windows)), key=lambda place: -len(windows[place]))
    while order:
        count = max(1, _POSITIONS_A_PASS // len(windows[order[0]]))
        yield order[:count]
        del order[:count]

"""An mlx-vlm model in the shape of one of mlx-lm's networks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.cache import make_prompt_cache

from ..engine.layout import Layout
from .patches import Patch, Vision


class VisionNetwork(nn.Module):
    # The engine passes the layout of each pass, which has the tokens as they were fed.
    takes_layout = True

    def __init__(self, model: Any, vision: Vision) -> None:
        super().__init__()
        self.vision = vision
        self.language_model = model.language_model
        # Listed, so that its weights are counted. `ProcessedImage` runs it.
        self.encoder = {name: part for name, part in model.items() if name != "language_model"}
        self.args = model.config
        # With M-RoPE it must be told every position, or it goes by those of the last picture.
        self.takes_positions = hasattr(self.language_model, "get_rope_index")
        # Some of those cut the mask off at the longest row, so keys must not be padded past it.
        self.slot_step = 1 if self.takes_positions else None
        # From this position on, Mistral's scale every row's attention as they do the first's.
        text = getattr(self.language_model, "config", None)
        rope = getattr(text, "rope_parameters", None) or {}
        is_scaled = rope.get("llama_4_scaling_beta")
        self.batches_up_to = rope["original_max_position_embeddings"] if is_scaled else math.inf
        self._embed = model.get_input_embeddings

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.language_model.layers)

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self.language_model))

    def __call__(
        self, inputs: mx.array, cache: list[Any] | None = None, layout: Layout | None = None
    ) -> mx.array:
        extras: dict[str, Any] = {}
        patches = [
            (batch_index, place, token)
            for batch_index, row in enumerate(layout.rows if layout else ())
            for place, token in enumerate(row.tokens)
            if isinstance(token, Patch)
        ]
        if layout and patches:
            extras = self._embedded(inputs, patches)
            layout.spans = _spans(layout, patches)
        if hasattr(self.language_model, "bidirectional_image_token_id"):
            # Gemma 3's own mask takes the new tokens for the last keys. The layout's is right.
            extras["has_image_tokens"] = False
        if self.takes_positions and layout:
            deltas = np.array(
                [_position_deltas(it.all_tokens, it.cached_len, layout.width) for it in layout.rows]
            )
            extras["position_ids"] = layout.positions - mx.array(deltas.transpose(2, 0, 1))
        return self.language_model(inputs, cache=cache, **extras).logits

    def _embedded(self, inputs: mx.array, patches: list[tuple[int, int, Patch]]) -> dict[str, Any]:
        features = self._embed(inputs, None)
        batch_indices, places, tokens = zip(*patches, strict=True)
        runs = [
            (picture.encode(), mx.array([token.index for token in run]))
            for picture, run in itertools.groupby(tokens, lambda token: token.picture)
        ]
        where, embeddings = (mx.array(batch_indices), mx.array(places)), features.inputs_embeds
        own = mx.concatenate([encoding.embeddings[indices] for encoding, indices in runs])
        embeddings[where] = own.astype(embeddings.dtype)
        extras = {"inputs_embeds": embeddings}
        if features.per_layer_inputs is not None:
            extras["per_layer_inputs"] = features.per_layer_inputs
        if stacks := [it.deepstack[:, indices] for it, indices in runs if it.deepstack is not None]:
            is_patch = mx.zeros(inputs.shape, mx.bool_)
            is_patch[where] = True
            extras["visual_pos_masks"] = is_patch
            extras["deepstack_visual_embeds"] = list(mx.concatenate(stacks, axis=1))
        return extras


def _spans(layout: Layout, patches: list[tuple[int, int, Patch]]) -> mx.array | None:
    spans = np.zeros((len(layout.rows), layout.width, 2), np.int32)
    for batch_index, place, patch in patches:
        if place + patch.ahead >= layout.lengths[batch_index]:
            raise ValueError("a picture was cut, though this model must be fed it in one pass")
        spans[batch_index, place] = patch.behind, patch.ahead
    return mx.array(spans) if spans.any() else None


def _position_deltas(tokens: Sequence[int], start: int, width: int) -> np.ndarray:
    """[width, 3]: by how much each slot from `start` on is past its time, row and column."""
    last = next((it for it in reversed(tokens[:start]) if isinstance(it, Patch)), None)
    deltas = np.full(
        (width, 3), last.delta_before + last.picture.delta_after if last else 0, np.int32
    )
    for place, token in enumerate(tokens[start : start + width]):
        if isinstance(token, Patch):
            deltas[place] = token.delta_before + token.picture.deltas[token.index]
            deltas[place + 1 :] = token.delta_before + token.picture.delta_after
    return deltas

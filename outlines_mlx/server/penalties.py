"""OpenAI's frequency and presence penalties, as a logits processor."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Penalties:
    """Unlike mlx-lm's, these count every generated token and none of the prompt's."""

    frequency: float
    presence: float
    prompt_length: int

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array:
        """[T] and [1, V] -> [1, V]."""
        if history.size <= self.prompt_length:
            return logits
        counts = mx.zeros(logits.shape[-1]).at[history[self.prompt_length :]].add(1)
        return logits - self.frequency * counts - self.presence * (counts > 0)

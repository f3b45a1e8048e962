"""The samplers of Outlines 0.x. Also importable as `outlines.samplers`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from .options import CompleteOptions, Options, is_integer

__all__ = ["beam_search", "greedy", "multinomial"]


def _check_count(name: str, count: int) -> None:
    if not is_integer(count) or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {count!r}")


@dataclass(frozen=True)
class GreedySampler:
    """Always the likeliest legal token, or the likeliest whole choice."""


@dataclass(frozen=True)
class MultinomialSampler:
    """Draws `samples` outputs for each prompt."""

    samples: int = 1
    _: KW_ONLY
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        _check_count("samples", self.samples)
        Options.parse(self._options(), CompleteOptions)

    def _options(self) -> dict[str, Any]:
        temperature = 1.0 if self.temperature is None else self.temperature
        return {"temperature": temperature, "top_k": self.top_k, "top_p": self.top_p}


@dataclass(frozen=True)
class BeamSearchSampler:
    """The `beams` likeliest distinct outputs for each prompt, best first, from `Model.search`."""

    beams: int = 1

    def __post_init__(self) -> None:
        _check_count("beams", self.beams)


Sampler = GreedySampler | MultinomialSampler | BeamSearchSampler

greedy = GreedySampler
multinomial = MultinomialSampler
beam_search = BeamSearchSampler

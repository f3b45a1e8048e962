"""What every policy is given, and how it turns readings into results."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..engine import numerics
from ..engine.protocol import Progress, Reading
from ..errors import ContextLengthError, NumericalError
from ..options import Options
from ..results import Alternative, Completion, Token, Usage
from ..results.logspace import log_sum
from ..text.prompts import Prompt, ThinkMarkers
from ..text.speller import Speller
from ..text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Task:
    vocabulary: Vocabulary
    context_length: int | None
    think: ThinkMarkers | None
    prompt: Prompt
    options: Options
    progress: Progress
    seed: int
    sample: int = 0
    streams: bool = False
    # Once the model has thought, `prompt` ends with that many tokens of the think block.
    reasoning: str | None = None
    reasoning_tokens: int = 0

    def room(self, used: int) -> float:
        """How many tokens fit after `used`."""
        return self.context_length - used if self.context_length else math.inf

    def check_fits(self, what: str, length: int) -> None:
        if self.room(length) < 0:
            raise ContextLengthError(
                f"{what} has {length:,} tokens, but the context holds {self.context_length:,}"
            )

    def key(self, *step: object) -> int:
        """The random key of a draw. It depends on nothing that batching can change."""
        message = repr((self.seed, self.sample, *step)).encode()
        return int.from_bytes(hashlib.blake2b(message, digest_size=7).digest())

    def draw(self, scores: Sequence[float], *step: object) -> int:
        """Pick among whole candidates as the options would pick among tokens."""
        options = self.options
        if options.sampler:
            # mlx-lm's samplers expect as many entries as a vocabulary has.
            logprobs = [*scores, *[-math.inf] * (self.vocabulary.width - len(scores))]
            index = int(options.sampler(mx.array(logprobs)[None] - log_sum(scores)).item())
            if not 0 <= index < len(scores):
                raise ValueError(f"the sampler picked entry {index}, which is no candidate")
            return index
        if options.temperature == 0 or max(scores) == -math.inf:
            return max(range(len(scores)), key=scores.__getitem__)
        return int(numerics.sample(mx.array([list(scores)]), [options], [self.key(*step)])[0])

    def steering(self, tokens: Iterable[int]) -> float:
        """What `logit_bias` adds to a whole candidate."""
        return sum(self.options.logit_bias.get(token, 0.0) for token in tokens)

    def describe(self, token: int, reading: Reading) -> Token:
        """The token without text or offset, which a `Speller` gives it."""
        spellings = self.vocabulary.spellings
        alternatives = tuple(
            Alternative(
                other,
                spellings[other],
                spellings[other].decode(errors="replace"),
                reading.logprob(other),
                reading.constrained_logprob(other),
            )
            for other in reading.top[: self.options.top_logprobs]
        )
        return Token(
            token,
            spellings[token],
            "",
            0,
            reading.logprob(token),
            reading.constrained_logprob(token),
            min(1.0, math.exp(reading.allowed - reading.total)),
            reading.ranks[token],
            reading.legal_count == 1,
            alternatives,
        )

    def end_logprob(self, reading: Reading) -> float:
        return min(0.0, log_sum(map(reading.logprob, self.vocabulary.end_tokens)))

    def describe_end(self, reading: Reading) -> Token:
        """Stopping by any end token: the likeliest one, with the probability of them all."""
        ends = self.vocabulary.end_tokens
        return dataclasses.replace(
            self.describe(max(ends, key=reading.logprob), reading),
            logprob=self.end_logprob(reading),
            constrained_logprob=min(0.0, log_sum(map(reading.constrained_logprob, ends))),
        )

    def completion(
        self, speller: Speller, end: Token | None, attempts: int = 1, **details: Any
    ) -> Completion:
        usage = Usage(
            prompt_tokens=len(self.prompt.tokens) - self.reasoning_tokens,
            cached_tokens=self.progress.cached_tokens,
            completion_tokens=len(speller.tokens) + self.reasoning_tokens,
            forward_passes=self.progress.forward_passes,
            attempts=attempts,
        )
        text = speller.text
        details = {"finish_reason": "stop", "_value": text} | details
        return Completion(
            text,
            tuple(speller.tokens),
            end and dataclasses.replace(end, offset=len(text)),
            usage=usage,
            reasoning=self.reasoning,
            stop_string=speller.stop_string,
            **details,
        )


def softmax(scores: Sequence[float]) -> list[float]:
    total = log_sum(scores)
    if total == -math.inf:
        raise NumericalError("the network gives every candidate a probability of zero")
    return [math.exp(score - total) for score in scores]

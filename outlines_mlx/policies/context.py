"""What every policy is given, and how it turns logits into tokens and completions."""

import dataclasses
import hashlib
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..chat.prompts import Prompt, PromptEncoder
from ..constraints.constraint import Language
from ..engine import device, numerics
from ..engine.protocol import LogitsResult, Policy, Progress
from ..engine.worker import PAUSE
from ..errors import PromptError
from ..options import Options
from ..results import Alternative, Completion, Token, Usage
from ..results.logspace import log_sum
from ..tokens.speller import Speller
from ..tokens.vocabulary import Vocabulary

# Choices of this many characters in all take some tens of milliseconds to tokenise.
_LONG_CHOICES = 20_000
_LONG_SOURCE = 5_000  # Likewise, to compile.


@dataclass(frozen=True)
class RequestContext:
    """One row of a call."""

    encoder: PromptEncoder
    prompt: Prompt
    options: Options
    progress: Progress
    seed: int
    sample: int = 0
    streams: bool = False
    # Once the model has thought, `prompt` ends with that many tokens of the think block.
    reasoning: str | None = None
    reasoning_tokens: int = 0
    # In place of the model's, where some control tokens are part of the text.
    own_vocabulary: Vocabulary | None = None
    # The text that values are taken from.
    source: str | None = None
    origin: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def begin(
        cls,
        encoder: PromptEncoder,
        prompt: Prompt,
        options: Options,
        progress: Progress,
        **details: Any,
    ) -> "RequestContext":
        encoder.check_fits("the prompt", len(prompt.tokens))
        seed = secrets.randbits(64) if options.seed is None else options.seed
        source = prompt.source if options.source is None else options.source
        if not isinstance(source, str | None):  # That of one row of a batch.
            raise PromptError(f"a source is one text, not {source!r:.60}")
        return cls(encoder, prompt, options, progress, seed, source=source, **details)

    def held(self, language: Language) -> Policy[Language]:
        """`language` with its quotes held to this row's source."""
        if language.for_source and len(self.source or "") > _LONG_SOURCE:
            yield PAUSE
        held = language.held_to(self.source)
        if held is not language and self.options.source is None and self.prompt.source_has_picture:
            raise PromptError(
                "a quote is held to text, and not to what a picture shows; "
                "use str for what is read off a picture, or pass source"
            )
        if held is not language and not held.choices:
            # Compiling is lazy, and belongs in the pause.
            held.grammar.start(self.vocabulary).mask()
        return held

    @property
    def vocabulary(self) -> Vocabulary:
        return self.own_vocabulary or self.encoder.vocabulary

    def room(self, used: int) -> float:
        """How many tokens fit after `used`."""
        return (self.encoder.context_length or math.inf) - used

    def key(self, *step: object) -> int:
        """The random key of one sampling step. It depends on nothing that batching can change."""
        message = repr((self.seed, self.sample, *step)).encode()
        return int.from_bytes(hashlib.blake2b(message, digest_size=7).digest())

    def sample_candidate(self, scores: Sequence[float], *step: object) -> int:
        """Pick among whole candidates as the options would pick among tokens."""
        options = self.options
        if not options.sampler and (options.temperature == 0 or max(scores) == -math.inf):
            return max(range(len(scores)), key=scores.__getitem__)
        with device.locked():  # A worker runs long steps of a policy outside the scheduler.
            if not options.sampler:
                keys = [self.key(*step)]
                return int(numerics.sample(mx.array([list(scores)]), [options], keys)[0])
            # mlx-lm's samplers expect as many entries as a vocabulary has.
            logprobs = [*scores, *[-math.inf] * (self.vocabulary.width - len(scores))]
            index = int(options.sampler(mx.array(logprobs)[None] - log_sum(scores)).item())
        if not 0 <= index < len(scores):
            raise ValueError(f"the sampler picked entry {index}, which is no candidate")
        return index

    def logit_bias_of(self, tokens: Iterable[int]) -> float:
        """What `logit_bias` adds to a whole candidate."""
        return sum(self.options.logit_bias.get(token, 0.0) for token in tokens)

    def describe(self, token: int, result: LogitsResult) -> Token:
        """The token without text or offset, which a `Speller` gives it."""
        spellings = self.vocabulary.spellings
        alternatives = tuple(
            Alternative(
                other,
                spellings[other],
                spellings[other].decode(errors="replace"),
                result.logprob(other),
                result.constrained_logprob(other),
            )
            for other in result.top[: self.options.top_logprobs]
        )
        return Token(
            token,
            spellings[token],
            "",
            0,
            result.logprob(token),
            result.constrained_logprob(token),
            min(1.0, math.exp(result.allowed - result.total)),
            result.ranks[token],
            result.legal_count == 1,
            alternatives,
        )

    def end_logprob(self, result: LogitsResult) -> float:
        return min(0.0, log_sum(map(result.logprob, self.vocabulary.end_tokens)))

    def describe_end(self, result: LogitsResult) -> Token:
        """Stopping by any end token: the likeliest one, with the probability of them all."""
        ends = self.vocabulary.end_tokens
        return dataclasses.replace(
            self.describe(max(ends, key=result.logprob), result),
            logprob=self.end_logprob(result),
            constrained_logprob=min(0.0, log_sum(map(result.constrained_logprob, ends))),
        )

    def completion(
        self,
        speller: Speller,
        end: Token | None,
        attempts: int = 1,
        language: Language | None = None,
        **details: Any,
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
        if language:
            details |= {"_is_json": language.has_fields(text), "_is_quote": language.is_quote}
        if details.get("_is_json") or details.get("_is_quote"):
            details["_source"] = self.source
        return Completion(
            text,
            tuple(speller.tokens),
            end and dataclasses.replace(end, offset=len(text)),
            usage=usage,
            reasoning=self.reasoning,
            stop_string=speller.stop_string,
            _origin=self.origin,
            **details,
        )


def pause_before_ranking(language: Language) -> Policy[None]:
    if sum(map(len, language.choices)) > _LONG_CHOICES:
        yield PAUSE

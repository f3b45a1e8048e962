"""The served model: its name, what was learnt for it, and its tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..calibration import Calibration
from ..chat.prompts import Prompt
from ..errors import ContextLengthError
from ..fitting import Decider, Extractor
from ..model import Model
from ..options import CompleteOptions, Options
from .learnt import Learnt

# The options for which a server can have defaults of its own.
DEFAULTS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Backend:
    """Any thread may call these."""

    def __init__(
        self,
        model: Model,
        name: str,
        ranks_fields: bool,
        decider: Decider | None,
        calibration: Calibration | None,
        extractor: Extractor | None,
        defaults: Mapping[str, Any],
    ) -> None:
        if unknown := defaults.keys() - DEFAULTS:
            raise ValueError(f"defaults can set {', '.join(DEFAULTS)}, not {min(unknown)}")
        Options.parse(defaults, CompleteOptions)
        self._max_tokens: int | None = defaults.get("max_tokens")
        self.sampling = {
            k: it for k, it in defaults.items() if k != "max_tokens" and it is not None
        }
        if extractor and extractor._task.model is not model:
            raise ValueError("the extractor is of another model; load it with the served one")
        self.extractor = extractor
        self.learnt = Learnt(decider, calibration, model._encoder.origin)
        self.name, self.ranks_fields = name, ranks_fields
        self.model = model
        self.encoder = model._encoder
        self.context_length = model.context_length
        self.worker, self.toolbox = model._worker, model._toolbox

    @property
    def max_tokens(self) -> int:
        return self._max_tokens or Options.max_tokens

    def raw_prompt(self, given: str | list[int], constrained: bool) -> Prompt:
        if isinstance(given, str):
            return self.encoder.encode_document(given, constrained)
        self.check_fits(len(given))
        return self.encoder.encode(given, Options(chat=False), constrained)

    def check_fits(self, length: int, is_answered: bool = False) -> None:
        if self.context_length and length + is_answered > self.context_length:
            included = ", the answer included" if is_answered else ""
            raise ContextLengthError(
                f"the prompt has {length:,} tokens, "
                f"but the context holds {self.context_length:,}{included}"
            )

    def spell(self, given: str | Sequence[int]) -> str:
        """The exact text of token ids, as it would stand in the middle of a document."""
        if isinstance(given, str):
            return given
        return self.encoder.vocabulary.decode(given).decode(errors="replace")

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # Without the offsets of the tokens, which would take most of the time and the memory.
        encode = self.model.mlx_tokenizer.backend_tokenizer.encode_batch_fast
        tokens, start = encode([text], add_special_tokens=False)[0].ids, self.encoder.start
        return start + tokens if add_special_tokens and tokens[:1] != start else tokens

    def detokenize(self, tokens: list[int]) -> str:
        return self.model.mlx_tokenizer.decode(self.encoder.check_ids(tokens))

    def tokenizer_info(self) -> dict[str, str | None]:
        tokenizer = self.model.mlx_tokenizer
        return {
            "eos_token": tokenizer.eos_token or self.spell([min(self.model.end_token_ids)]),
            "bos_token": tokenizer.bos_token,
            "pad_token": tokenizer.pad_token,
            "chat_template": self.encoder.template.source or None,
        }

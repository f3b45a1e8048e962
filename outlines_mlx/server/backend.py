"""The model as the server uses it. Only this file touches the model's private parts."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..calibration import Calibration
from ..chat.prompts import Prompt
from ..constraints.constraint import Language, language_of
from ..engine.protocol import Policy, Progress
from ..errors import ConstraintError, ContextLengthError
from ..fitting import Decider
from ..model import Model
from ..options import CompleteOptions, Options
from ..policies.decide import Survey
from ..policies.score import score
from ..policies.task import Task, check_options
from ..questions import Question
from ..results import Token
from .errors import ApiError
from .learnt import Learnt


class Backend:
    """Any thread may call these. What runs the network is a policy, and so waits its turn."""

    def __init__(
        self,
        model: Model,
        name: str,
        ranks_fields: bool,
        decider: Decider | None,
        calibration: Calibration | None,
    ) -> None:
        self.learnt = Learnt(decider, calibration, model._encoder.origin)
        self.name, self.ranks_fields = name, ranks_fields
        self._model = model
        self.encoder = model._encoder
        self.context_length = model.context_length
        self.worker = model._worker

    def language(self, output_type: Any, whitespace_pattern: str | None = None) -> Language:
        return language_of(self._model.compile(output_type, whitespace_pattern=whitespace_pattern))

    def options(self, given: Mapping[str, Any]) -> Options:
        return Options.parse(given, CompleteOptions)

    def check(self, options: Options, language: Language | None) -> None:
        check_options(options, language, self.encoder)

    def tools(self, given: Mapping[str, Any]) -> Options:
        """The options about tools, with those compiled."""
        try:
            return self._model._toolbox.prepare(self.options(given))
        except ConstraintError as error:
            raise ApiError(f"tools: {error}", "tools", code="invalid_constraint") from None
        except ValueError as error:
            is_choice = str(error).startswith("tool_choice")
            raise ApiError(str(error), "tool_choice" if is_choice else "tools") from None

    def raw_prompt(self, given: str | list[int], constrained: bool) -> Prompt:
        if isinstance(given, str):
            return self.encoder.encode_document(given, constrained)
        self.check_fits(len(given))
        return self.encoder.encode(given, Options(chat=False), constrained)

    def survey(self, questions: Mapping[str, Question]) -> Survey:
        return self._model._survey(questions, None, {})

    def check_fits(self, length: int, is_answered: bool = False) -> None:
        if self.context_length and length + is_answered > self.context_length:
            raise ContextLengthError(
                f"the prompt has {length:,} tokens, but the context holds {self.context_length:,}"
                + ", the answer included" * is_answered
            )

    def score(
        self, given: str | list[int], top: int, progress: Progress
    ) -> Policy[tuple[Token, ...]]:
        """One token for each of a raw prompt's, the first without a log-probability."""
        task = Task.begin(self.encoder, Prompt([]), Options(top_logprobs=top), progress)
        tokens = (yield from score(task, given)).tokens
        if tokens and tokens[0].logprob is None:
            return tokens
        (bos,) = self.encoder.start  # The library leaves out a BOS that it has added.
        return Token(bos, b"", "", 0, None, None, None, None, False, ()), *tokens

    def spell(self, tokens: Sequence[int]) -> str:
        """The exact text of `tokens`, as it would stand in the middle of a document."""
        return self.encoder.vocabulary.decode(tokens).decode(errors="replace")

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # Without the offsets of the tokens, which would take most of the time and the memory.
        encode = self._model.mlx_tokenizer.backend_tokenizer.encode_batch_fast
        tokens, start = encode([text], add_special_tokens=False)[0].ids, self.encoder.start
        return start + tokens if add_special_tokens and tokens[:1] != start else tokens

    def detokenize(self, tokens: list[int]) -> str:
        return self._model.mlx_tokenizer.decode(self.encoder.check_ids(tokens))

    def tokenizer_info(self) -> dict[str, str | None]:
        tokenizer = self._model.mlx_tokenizer
        return {
            "eos_token": tokenizer.eos_token or self.spell([min(self._model.end_token_ids)]),
            "bos_token": tokenizer.bos_token,
            "pad_token": tokenizer.pad_token,
            "chat_template": self.encoder.template.source or None,
        }

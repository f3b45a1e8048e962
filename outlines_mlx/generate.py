"""The generators of Outlines 0.x. Also importable as `outlines.generate`."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import interegular.fsm
from outlines.models.mlxlm import MLXLM
from outlines.types import CFG, Regex

from . import batches
from .chat.prompts import Trusted
from .constraints.constraint import Constraint, language_of
from .constraints.python_types.json_types import json_type
from .constraints.schema.compiling import load_schema
from .errors import ConstraintError, TruncatedError
from .loading import from_mlxlm
from .model import Model
from .options import is_integer
from .pictures import has_picture
from .results import Completion, Ranking
from .running import TokenStream, run, run_requests
from .samplers import BeamSearchSampler, MultinomialSampler, Sampler
from .tasks import Generate, Search
from .texts import refuse_tools, stream_text, text_of

__all__ = ["cfg", "choice", "format", "fsm", "json", "regex", "text"]

_DEFAULT_K = 5
_wrapped: weakref.WeakKeyDictionary[MLXLM, Model] = weakref.WeakKeyDictionary()


class Generator:
    """A model bound to an output type and a sampler.

    A list of prompts gives a list of results, and so do several samples; both give a list of lists.
    """

    def __init__(
        self, model: Model, constraint: Constraint | None, sampler: Sampler | None
    ) -> None:
        if sampler is not None and not isinstance(sampler, Sampler):
            raise TypeError(
                f"sampler must come from outlines.samplers, not {sampler!r:.60}; "
                "pass mlx-lm's samplers to the call instead"
            )
        self.model = model
        self.constraint = constraint
        self.sampler = sampler

    def __call__(
        self,
        prompts: Any,
        max_tokens: int | None = None,
        stop_at: str | list[str] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Any:
        """The parsed values. Raises `TruncatedError` if an output was cut short."""
        refuse_tools(options)
        options |= _given(max_tokens=max_tokens, stop_at=stop_at, seed=seed)
        return self._run(prompts, options, parse=True)

    def complete(
        self,
        prompts: Any,
        max_tokens: int | None = None,
        stop_at: str | list[str] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Any:
        """A `Completion` in place of each value."""
        options |= _given(max_tokens=max_tokens, stop_at=stop_at, seed=seed)
        return self._run(prompts, options, parse=False)

    def stream(
        self,
        prompts: Any,
        max_tokens: int | None = None,
        stop_at: str | list[str] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Pieces of text. Several outputs advance side by side, with "" for those that are over."""
        if isinstance(self.sampler, BeamSearchSampler):
            raise ValueError("a beam search has no output before it ends, so it cannot stream")
        refuse_tools(options)
        options |= _given(max_tokens=max_tokens, stop_at=stop_at, seed=seed)
        options, samples = self._sampling(options)
        is_batch, prompts = _is_batch(prompts), _trusted(prompts)
        task = Generate(self.model, self.constraint, **options)
        streams = [
            stream_text(TokenStream(task, prompt, sample=sample), options)
            for prompt in (prompts if is_batch else [prompts])
            for sample in range(samples)
        ]

        def shaped(pieces: tuple[str, ...]) -> Any:
            rows = _grouped(list(pieces), samples)
            return rows if is_batch else rows[0]

        return map(shaped, itertools.zip_longest(*streams, fillvalue=""))

    def rank(self, prompts: Any, k: int | None = None, **options: Any) -> Any:
        """A `Ranking` of all the choices, or of the `k` likeliest outputs (five by default)."""
        is_batch, prompts = _is_batch(prompts), _trusted(prompts)
        if self.constraint and language_of(self.constraint).choices:
            rank: Any = self.model.rank_batch if is_batch else self.model.rank
            return rank(prompts, self.constraint, k=k, **options)
        if k is None:
            k = self.sampler.beams if isinstance(self.sampler, BeamSearchSampler) else _DEFAULT_K
        if not is_batch:
            return self.model.search(prompts, self.constraint, k=k, **options)
        return_errors = options.pop("return_errors", False)
        outcomes = run(Search(self.model, self.constraint, k, **options), prompts)
        return batches.collect(outcomes, len(prompts), return_errors)

    def _sampling(self, options: dict[str, Any]) -> tuple[dict[str, Any], int]:
        if isinstance(self.sampler, MultinomialSampler):
            return self.sampler._options() | options, self.sampler.samples
        return options, 1

    def _run(self, prompts: Any, options: dict[str, Any], parse: bool) -> Any:
        is_batch, prompts = _is_batch(prompts), _trusted(prompts)
        rows = list(prompts) if is_batch else [prompts]
        return_errors = options.pop("return_errors", False)
        groups: Iterator[Any]
        if isinstance(self.sampler, BeamSearchSampler):
            count = self.sampler.beams
            options.pop("seed", None)  # As under greedy, nothing is drawn.
            rankings = run(Search(self.model, self.constraint, count, **options), rows)
            groups = (
                [c.completion for c in r] if isinstance(r, Ranking) else [r] for r in rankings
            )
        else:
            options, count = self._sampling(options)
            shared, own = batches.split_sources(options)
            task = Generate(self.model, self.constraint, **shared)
            requests = (
                task.request(row, sample=sample, **keywords)
                for row, keywords in batches.in_step(rows, own)
                for sample in range(count)
            )
            outcomes = run_requests(task, requests)
            groups = (list(itertools.islice(outcomes, count)) for _ in rows)

        def result(group: list[Completion | Exception]) -> Any:
            try:
                values = [self._unwrap(outcome, options, parse) for outcome in group]
            except Exception as error:
                if isinstance(error, TruncatedError):
                    error.results = group
                return error
            return values if count > 1 else values[0]

        results = map(result, groups)
        if is_batch:
            return batches.collect(results, len(rows), return_errors)
        (only,) = results
        if isinstance(only, Exception) and not return_errors:
            raise only
        return only

    def _unwrap(self, outcome: Completion | Exception, options: dict[str, Any], parse: bool) -> Any:
        if isinstance(outcome, Exception):
            raise outcome
        if not parse:
            return outcome
        return outcome.value if self.constraint else text_of(outcome, options)


def text(model: MLXLM, sampler: Sampler | None = None) -> Generator:
    """Free text."""
    return Generator(_ours(model), None, sampler)


def choice(model: MLXLM, choices: Any, sampler: Sampler | None = None) -> Generator:
    """One of `choices` (a list or an Enum), decided by the likelihood of each as a whole."""
    ours = _ours(model)
    if isinstance(choices, enum.EnumMeta):
        return Generator(ours, ours.compile(choices), sampler)
    return Generator(ours, ours._compiler.compile_choices(choices), sampler)


def regex(model: MLXLM, regex_str: str | Regex, sampler: Sampler | None = None) -> Generator:
    """Text that matches a Python regex in full."""
    if not isinstance(regex_str, str) and not hasattr(regex_str, "matches"):
        raise ConstraintError(f"a regex must be a str, not {type(regex_str).__name__}")
    return format(model, Regex(regex_str) if isinstance(regex_str, str) else regex_str, sampler)


def json(
    model: MLXLM,
    schema_object: Any,
    sampler: Sampler | None = None,
    whitespace_pattern: str | None = None,
) -> Generator:
    """JSON for a Pydantic model, a schema (text, dict or genson), a function or an Enum."""
    ours = _ours(model)
    if isinstance(schema_object, str):
        schema_object = load_schema(schema_object)
        if not isinstance(schema_object, dict):
            raise ConstraintError("the schema must be a JSON object")
    elif isinstance(schema_object, enum.EnumMeta):
        schema_object = _enum_schema(schema_object)
    constraint = ours.compile(schema_object, whitespace_pattern=whitespace_pattern)
    if not language_of(constraint).is_json:
        raise ConstraintError(
            f"{schema_object!r:.60} is no JSON schema; use generate.format for it"
        )
    return Generator(ours, constraint, sampler)


def format(model: MLXLM, python_type: Any, sampler: Sampler | None = None) -> Generator:
    """A value of a Python type such as `int`, `float`, `bool` or `datetime.date`."""
    ours = _ours(model)
    return Generator(ours, ours.compile(python_type), sampler)


def cfg(model: MLXLM, cfg_str: str, sampler: Sampler | None = None) -> Generator:
    """Text in the language of a Lark or GBNF grammar."""
    return format(model, cfg_str if isinstance(cfg_str, CFG) else CFG(cfg_str), sampler)


def fsm(model: MLXLM, fsm: interegular.fsm.FSM, sampler: Sampler | None = None) -> Generator:
    """Text that an `interegular` FSM accepts."""
    if not isinstance(fsm, interegular.fsm.FSM):
        raise ConstraintError(f"expected an interegular FSM, not {type(fsm).__name__}")
    return format(model, fsm, sampler)


def _ours(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    if not isinstance(model, MLXLM):
        raise TypeError(
            f"the first argument must be the model, not {type(model).__name__}; outlines.generate "
            "works with MLX models, from outlines_mlx.load or outlines.from_mlxlm"
        )
    if model not in _wrapped:
        _wrapped[model] = from_mlxlm(model.model, model.mlx_tokenizer)
    return _wrapped[model]


def _enum_schema(members: Any) -> dict[str, Any]:
    """A member is a JSON value, or a function (wrapped in `partial`) whose arguments are wanted."""
    values = [member.value for member in members]
    if not any(map(callable, values)):
        return {"enum": values}
    options = []
    definitions: dict[str, Any] = {}
    for value in values:
        arguments = json_type(getattr(value, "func", value)) if callable(value) else None
        options.append(arguments.schema if arguments else {"const": value})
        definitions |= options[-1].pop("$defs", {})
    return {"anyOf": options, "$defs": definitions}


def _is_batch(prompts: Any) -> bool:
    """A list of messages, of token ids, or of texts and pictures is one prompt."""
    if has_picture(prompts):
        return False
    if hasattr(prompts, "tolist"):  # An array, or a column of a table.
        prompts = prompts.tolist()
    if not isinstance(prompts, list | tuple):
        return False
    return not prompts or not (isinstance(prompts[0], Mapping) or is_integer(prompts[0]))


def _trusted(prompts: Any) -> Any:
    """Programs for Outlines 0.x render their own chats."""
    if _is_batch(prompts):
        return [Trusted(each) if isinstance(each, str) else each for each in prompts]
    return Trusted(prompts) if isinstance(prompts, str) else prompts


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _grouped(items: list[str], size: int) -> list[Any]:
    return items if size == 1 else [items[i : i + size] for i in range(0, len(items), size)]

"""From a request body to questions. This tokenises and compiles, so it has a thread of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from outlines.types import CFG, Regex

from ..constraints.constraint import Language
from ..options import DEFAULT_THINKING_BUDGET, Options
from ..text.prompts import Prompt
from . import limits, tools
from .answers import Question
from .backend import Backend
from .bodies import ChatBody, CompletionBody, Effort, Function, Generation, StructuredOutputs
from .errors import ApiError, blaming
from .penalties import Penalties

_THINKING_BUDGETS: dict[Effort, int] = {
    "none": 0,
    "minimal": 64,
    "low": 256,
    "medium": DEFAULT_THINKING_BUDGET,
    "high": 4096,
    "xhigh": 8192,
    "max": 16384,
}


def chat_questions(backend: Backend, body: ChatBody) -> list[Question]:
    functions = tools.callable_functions(body)
    language = _language(backend, body)
    if functions and language:
        raise ApiError("a tool call excludes response_format and structured_outputs", "tools")
    budget = _THINKING_BUDGETS[body.effort]
    if budget and not backend.can_think:
        raise ApiError("this model has no think tokens, so it cannot reason", "reasoning_effort")
    with blaming("messages"):
        prompt = backend.chat_prompt(tools.plain_messages(body.messages, functions), budget > 0)
        backend.check_fits(len(prompt.tokens), is_answered=True)

    # A limit covers reasoning too. Half of it is kept for the answer.
    limit = body.max_completion_tokens or body.max_tokens
    options = _options(backend, body, prompt, limit or Options.max_tokens + budget)
    thinking = min(budget, limit // 2) if limit else budget
    question = Question(
        prompt,
        dataclasses.replace(options, top_logprobs=body.top_logprobs, thinking=thinking or None),
        language,
        {function.name: _arguments(backend, function) for function in functions},
        given=prompt.tokens,
        prompt_top=body.prompt_logprobs,
        streams=body.stream,
    )
    return [question]


def completion_questions(backend: Backend, body: CompletionBody) -> list[Question]:
    language = _language(backend, body)
    limit = Options.max_tokens if body.max_tokens is None else body.max_tokens
    tops = [body.prompt_logprobs, body.logprobs if body.echo else None]
    prompt_top = max((top for top in tops if top is not None), default=None)

    def question(index: int, given: str | list[int]) -> Question:
        with blaming(f"prompt[{index}]" if len(body.prompt) > 1 else "prompt"):
            prompt = backend.raw_prompt(given, constrained=language is not None)
            backend.check_fits(len(prompt.tokens), is_answered=limit > 0)
        options = _options(backend, body, prompt, limit)
        return Question(
            prompt,
            dataclasses.replace(options, top_logprobs=body.logprobs or 0),
            language,
            given=given,
            prompt_top=prompt_top,
            echo=body.echo,
            streams=body.stream,
        )

    return [question(index, given) for index, given in enumerate(body.prompt)]


def _options(backend: Backend, body: Generation, prompt: Prompt, limit: int) -> Options:
    penalties = Penalties(body.frequency_penalty, body.presence_penalty, len(prompt.tokens))
    settings = {
        # The smallest nucleus is the best token.
        "temperature": body.temperature if body.top_p else 0.0,
        "top_p": body.top_p or None,
        "top_k": max(body.top_k, 0),
        "min_p": body.min_p,
        "seed": body.seed,
        "stop_at": [stop for stop in body.stop if stop],
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()},
        "logits_processors": [penalties] if _penalty_in(body) else None,
        "chat": prompt.is_chat,
    }
    try:
        options = backend.options(settings)
    except ValueError as error:
        raise ApiError(str(error)) from None
    # Set afterwards, because only here is a limit of zero of any use.
    return dataclasses.replace(options, max_tokens=limit)


def _penalty_in(body: Generation) -> str | None:
    names = ("frequency_penalty", "presence_penalty")
    return next((name for name in names if getattr(body, name)), None)


def _language(backend: Backend, body: Generation) -> Language | None:
    if outputs := body.structured_outputs:
        param = "structured_outputs"
        output_type, whitespace_pattern = _output_type(outputs), outputs.whitespace_pattern
    elif body.response_format.type != "text":
        param, named = "response_format", body.response_format.json_schema
        output_type, whitespace_pattern = named.definition if named else dict, None
    else:
        return None
    with _compiling(param, param):
        language = backend.language(output_type, whitespace_pattern)
    if len(language.choices) > limits.RANKED_CHOICES:
        raise ApiError(f"{param}: past the limit of {limits.RANKED_CHOICES:,} choices", param)
    with blaming(param):  # Here, because choices are tokenised on the model's thread.
        backend.check_characters("a choice", max(map(len, language.choices), default=0))
    if language.choices and (penalty := _penalty_in(body)):
        raise ApiError(f"{penalty} works token by token, but choices are ranked whole", penalty)
    return language


def _arguments(backend: Backend, function: Function) -> Language:
    with _compiling("tools", f"the parameters of {function.name!r}"):
        return backend.language(tools.arguments_schema(function))


def _output_type(outputs: StructuredOutputs) -> Any:
    if outputs.choice is not None:
        return outputs.choice
    if outputs.regex is not None:
        return Regex(outputs.regex)
    if outputs.grammar is not None:
        return CFG(outputs.grammar)
    return dict if outputs.definition is None else outputs.definition


@contextlib.contextmanager
def _compiling(param: str, what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # ConstraintError is one.
        raise ApiError(f"{what}: {error}", param, code="invalid_constraint") from None

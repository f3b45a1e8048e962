"""What the request bodies share. A field that is not listed is refused, so none is ignored."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from outlines.types import CFG, Regex
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from ..chat.prompts import Prompt
from ..constraints.constraint import Language
from ..options import OPTIONS, PENALTIES, Options, Rule
from . import limits
from .backend import Backend
from .errors import ApiError, blaming

TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
# For fields that have no bearing on the result.
Unused = Any
# More than any body has. Pydantic would take seconds to complain of each of a great many.
_MOST_FIELDS = 100


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"{len(given):,} fields are more than this object can have")
        return {name: value for name, value in given.items() if value is not None}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _decoded(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


class NamedSchema(Body):
    name: Unused = None
    description: Unused = None
    strict: Unused = None  # Every schema is enforced.
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


class StructuredOutputs(Body):
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    regex: str | None = None
    definition: Annotated[dict[str, Any] | None, BeforeValidator(_decoded)] = Field(
        None, alias="json"
    )
    json_object: bool = False
    grammar: str | None = None
    whitespace_pattern: str | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (self.choice, self.regex, self.definition, self.grammar, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of choice, regex, json, json_object and grammar")
        return self

    @property
    def output_type(self) -> object:
        if self.choice is not None:
            return self.choice
        if self.regex is not None:
            return Regex(self.regex)
        if self.grammar is not None:
            return CFG(self.grammar)
        return dict if self.definition is None else self.definition


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Unused = None


def _field_for(rule: Rule) -> Any:
    def check(value: object) -> object:
        if not rule.is_legal(value):
            raise ValueError(f"Input should be {rule.expected}")
        return value

    return Annotated[object, BeforeValidator(check)], None


# The library's options that a request takes under their own names and rules.
_SERVED = {name: _field_for(option.rule) for name, option in OPTIONS.items() if option.served}
_ServedOptions: Any = create_model("ServedOptions", __base__=Body, **_SERVED)


class Generation(_ServedOptions):
    """The fields of every request that generates, where the API has rules of its own for them."""

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    stop: Annotated[
        list[Annotated[str, Field(max_length=limits.STOP_LENGTH)]],
        BeforeValidator(_listed),
    ] = Field([], max_length=limits.STOP_STRINGS)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, fail_fast=True)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: TopCount | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Unused = None

    @property
    def choice_count(self) -> int:
        return self.n

    @model_validator(mode="after")
    def _shared_fields_agree(self) -> Self:
        if self.structured_outputs and self.response_format.type != "text":
            raise ApiError("structured_outputs excludes response_format", "structured_outputs")
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if self.choice_count > limits.CHOICES_PER_REQUEST:
            raise ApiError(
                f"prompts times n is {self.choice_count:,}, "
                f"past the limit of {limits.CHOICES_PER_REQUEST} choices in one request",
                "prompt",
            )
        return self

    @property
    def _penalty(self) -> str | None:
        given = (name for name in PENALTIES if getattr(self, name) is not None)
        return next((name for name in given if getattr(self, name) != OPTIONS[name].default), None)

    def options(self, backend: Backend, prompt: Prompt, limit: int, top: int) -> Options:
        given = {name: getattr(self, name) for name in (*_SERVED, *PENALTIES)} | {
            "temperature": self.temperature if self.top_p else 0.0,  # top_p 0 keeps one token.
            "top_p": self.top_p or None,
            "top_k": max(self.top_k, 0),
            "stop_at": [stop for stop in self.stop if stop],
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "top_logprobs": top,
            "chat": prompt.is_chat,
        }
        try:
            # The limit is set afterwards, because only a request may have one of zero.
            return dataclasses.replace(backend.options(given), max_tokens=limit)
        except ValueError as error:
            raise ApiError(str(error)) from None

    def language(self, backend: Backend) -> Language | None:
        if outputs := self.structured_outputs:
            param = "structured_outputs"
            output_type, whitespace_pattern = outputs.output_type, outputs.whitespace_pattern
        elif self.response_format.type != "text":
            param, named = "response_format", self.response_format.json_schema
            output_type, whitespace_pattern = named.definition if named else dict, None
        else:
            return None
        with compiling(param, param):
            language = backend.language(output_type, whitespace_pattern)
        if len(language.choices) > limits.RANKED_CHOICES:
            raise ApiError(f"{param}: past the limit of {limits.RANKED_CHOICES:,} choices", param)
        with blaming(param):  # Here, because choices are tokenised on the model's thread.
            backend.encoder.check_size("a choice", max(language.choices, key=len, default=""))
        if language.choices and (penalty := self._penalty):
            raise ApiError(f"{penalty} works token by token, but choices are ranked whole", penalty)
        return language


@contextlib.contextmanager
def compiling(param: str, what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # ConstraintError is one.
        raise ApiError(f"{what}: {error}", param, code="invalid_constraint") from None


class TokenizeBody(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)

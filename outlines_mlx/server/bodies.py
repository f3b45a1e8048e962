"""What the request bodies share. A field that is not listed is refused, so none is ignored."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from outlines.types import CFG, Regex
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from ..constraints.constraint import Constraint, language_of
from ..options import OPTIONS, PENALTIES, Rule
from . import limits
from .answers import Respond
from .backend import Backend
from .contents import count_pictures
from .errors import ApiError, blaming
from .foreign_fields import IDLE, in_our_words

TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
# For fields that have no bearing on the result.
Unused = Any
# More than any body has. Pydantic would take seconds to complain of each of a great many.
_MOST_FIELDS = 100
_UNREAD_CONTENT = {
    "audio": "text",
    "function_call": "tool_calls",
    "images": "image_url parts",
    "parts": "content",
    "text": "content",
}
# In a schema's text. A property of such a name is followed by a brace.
_EXPLAINED = re.compile(r'"(description|examples?)": [^{]')


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Fields of other servers that ask for nothing at these values, and are refused at any other.
    only_defaults: ClassVar[Mapping[str, object]] = {}
    # Whether it repeats earlier turns, whose flaws would fail every later request.
    has_history: ClassVar[bool] = False

    @property
    def has_tools(self) -> bool:
        return False

    @property
    def picture_count(self) -> int:
        """Those in its list of messages, whatever that is called."""
        lists = (each for each in vars(self).values() if isinstance(each, list))
        items = [vars(it) for each in lists for it in each if isinstance(it, Body)]
        contents = (it.get(key) for it in items for key in ("content", "output"))
        return count_pictures(contents)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"{len(given):,} fields are more than this object can have")
        idle, fields = cls.only_defaults, cls.translated(given)
        return {name: it for name, it in fields.items() if it not in (None, idle.get(name))}

    @classmethod
    def translated(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The fields, with any that have other names under those of this class."""
        return given


class HistoryItem(Body):
    """Clients send back what servers have added to a reply, and add notes of their own.

    No field of those is for the model, so an unknown one is passed over, unless it has content.
    """

    model_config = ConfigDict(extra="ignore")

    @classmethod
    def translated(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in filter(given.get, _UNREAD_CONTENT):
            raise ValueError(f"{name} is not supported; use {_UNREAD_CONTENT[name]}")
        return given


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_LENGTH)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(_listed),
]


def _decoded(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


class NamedSchema(Body):
    name: Unused = None
    description: str = ""
    strict: Unused = None  # Every schema is enforced.
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")

    @property
    def instruction(self) -> str:
        """For the model, if the schema has words that its mask cannot convey.

        Otherwise the prompt stays as it is, and the answer is that of every other route.
        """
        schema = json.dumps(self.definition, ensure_ascii=False)
        if not (self.description or _EXPLAINED.search(schema)):
            return ""
        lines = [self.description, "Answer in JSON that follows this schema:", schema]
        return "\n".join(filter(None, lines))


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


Choices = Annotated[list[str], Field(fail_fast=True)]
Schema = Annotated[dict[str, Any] | None, BeforeValidator(_decoded)]


class StructuredOutputs(Body):
    only_defaults = dict.fromkeys(
        ["disable_fallback", "disable_any_whitespace", "disable_additional_properties"], False
    )

    choice: Choices | None = None
    regex: str | None = None
    definition: Schema = Field(None, alias="json")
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
    only_defaults: ClassVar[Mapping[str, object]] = {"continuous_usage_stats": False}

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

    only_defaults: ClassVar[Mapping[str, object]] = IDLE

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    stop: Stops = Field([])
    ignore_eos: bool = False
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, fail_fast=True)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    # vLLM's earlier names for the same.
    guided_choice: Choices | None = None
    guided_regex: str | None = None
    guided_json: Schema = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    prior: dict[str, float] | str | None = None
    prompt_logprobs: TopCount | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Unused = None

    @classmethod
    def translated(cls, given: dict[str, Any]) -> dict[str, Any]:
        return in_our_words(given)

    def with_defaults(self, backend: Backend) -> Self:
        """The server's sampling is for free text and tools. A value stays the likeliest."""
        missing = {name: it for name, it in backend.sampling.items() if not self.sets(name)}
        return self if self._constraints() else self.model_copy(update=missing)

    @property
    def choice_count(self) -> int:
        return self.n

    @model_validator(mode="after")
    def _shared_fields_agree(self) -> Self:
        if len(params := list(self._constraints())) > 1:
            raise ApiError(f"{params[0]} excludes {params[1]}", params[0])
        if len(self.source or "") > limits.SOURCE_CHARACTERS:
            raise ApiError(
                f"source: past the limit of {limits.SOURCE_CHARACTERS:,} characters", "source"
            )
        if self.ignore_eos and self.is_constrained:
            raise ApiError("ignore_eos is for free text, without constraint or tools", "ignore_eos")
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

    @property
    def is_constrained(self) -> bool:
        return bool(self._constraints())

    @property
    def used_temperature(self) -> float:
        """Free text is sampled, as at OpenAI. A value is the likeliest, unless asked otherwise."""
        if self.temperature is not None:
            return self.temperature
        narrows_draws = self.top_p < 1 or self.top_k > 0 or self.min_p
        wants_draws = self.n > 1 or self.seed is not None or narrows_draws
        return 0.0 if self.is_constrained and not wants_draws else 1.0

    def task(
        self,
        backend: Backend,
        constraint: Constraint | None,
        limit: int,
        prompt_top: int | None,
        echoes: bool = False,
        **more: Any,
    ) -> Respond:
        """With the options that all routes share, and `more` of the library's."""
        ranks_fields = backend.ranks_fields if self.rank_fields is None else self.rank_fields
        given: dict[str, Any] = {name: getattr(self, name) for name in (*_SERVED, *PENALTIES)} | {
            "temperature": self.used_temperature if self.top_p else 0.0,  # 0 keeps one token.
            "top_p": self.top_p or None,
            "top_k": max(self.top_k, 0),
            "stop_at": [stop for stop in self.stop if stop],
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "prior": self.prior,
            "rank_fields": None if ranks_fields else False,  # Without JSON it changes nothing.
        }
        if self.ignore_eos:
            given["logit_bias"] |= dict.fromkeys(backend.model.end_token_ids, -math.inf)
        given |= more
        calibrated = backend.learnt.options_for(language_of(constraint) if constraint else None)
        given |= {name: it for name, it in (calibrated or {}).items() if not self.sets(name)}
        try:
            return Respond(backend, constraint, limit, prompt_top, echoes, self.stream, **given)
        except ValueError as error:
            raise ApiError(str(error)) from None

    def sets(self, option: str) -> bool:
        """Whether the request, or its route, has a say on this option of the library's."""
        return option in self.model_fields_set or option == "chat"

    def json_format(self) -> tuple[str, object]:
        """The field in which OpenAI's API asks for JSON, and the output type there, if any."""
        format = self.response_format
        kind = format.json_schema.definition if format.json_schema else dict
        return "response_format", None if format.type == "text" else kind

    def named_schema(self) -> NamedSchema | None:
        """A schema that was sent in OpenAI's way."""
        return self.response_format.json_schema

    def _constraints(self) -> dict[str, Any]:
        """The output types that are asked for, by their fields."""
        given = {
            "structured_outputs": self.structured_outputs and self.structured_outputs.output_type,
            "guided_choice": self.guided_choice,
            "guided_regex": None if self.guided_regex is None else Regex(self.guided_regex),
            "guided_json": self.guided_json,
            "guided_grammar": None if self.guided_grammar is None else CFG(self.guided_grammar),
        }
        pairs = [*given.items(), self.json_format()]
        return {param: kind for param, kind in pairs if kind is not None}

    def constraint(self, backend: Backend) -> Constraint | None:
        if not (constraints := self._constraints()):
            return None
        ((param, output_type),) = constraints.items()
        whitespace_pattern = self.guided_whitespace_pattern
        if self.structured_outputs and self.structured_outputs.whitespace_pattern is not None:
            whitespace_pattern = self.structured_outputs.whitespace_pattern
        with compiling(param, param):
            constraint = backend.model.compile(output_type, whitespace_pattern=whitespace_pattern)
        language = language_of(constraint)
        if len(language.choices) > limits.RANKED_CHOICES:
            raise ApiError(f"{param}: past the limit of {limits.RANKED_CHOICES:,} choices", param)
        with blaming(param):
            backend.encoder.check_size("a choice", max(language.choices, key=len, default=""))
        if language.choices and (penalty := self._penalty):
            raise ApiError(f"{penalty} works token by token, but choices are ranked whole", penalty)
        return constraint


@contextlib.contextmanager
def compiling(param: str, what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # ConstraintError is one.
        raise ApiError(f"{what}: {error}", param, code="invalid_constraint") from None

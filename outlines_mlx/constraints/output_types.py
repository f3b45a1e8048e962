"""Every kind of output type, turned into a language."""

from __future__ import annotations

import enum
import json
import typing
from collections.abc import Callable, Iterable
from typing import Any

import interegular.fsm
import llguidance
import pydantic
from llguidance import LLMatcher
from outlines import grammars
from outlines.types import dsl, utils

from .. import limits
from ..errors import ConstraintError
from . import core, regexes, values
from .constraint import Language, Source
from .fsm import automaton_from_fsm
from .guidance import Grammar
from .schemas import CompiledSchema, JsonStyle, compile_schema, load_schema, whitespace_regex
from .terms import contains_schema, samples, to_lark, to_rust

_ANY_OBJECT = {"type": "object"}


def to_language(output_type: Any, style: JsonStyle, backend: str | None) -> Language:
    if found := _schema_of(output_type):
        if isinstance(output_type, dsl.JsonSchema) and style.whitespace_pattern is None:
            style = JsonStyle(style.extra_keys, output_type.whitespace_pattern)
        return _json_language(*found, style, backend)

    if isinstance(output_type, list | tuple | set | frozenset):
        return choice_language(output_type)
    is_fsm = isinstance(output_type, interegular.fsm.FSM)
    listed = None if is_fsm else _listed_values(output_type)
    if isinstance(output_type, dsl.Regex) and listed and len(listed) == 1:
        listed = None  # One literal is forced text, which needs no ranking.
    term = None if is_fsm or listed is not None else _term_of(output_type)
    if style != JsonStyle() and not (term and contains_schema(term)):
        raise ValueError("extra_keys and whitespace_pattern apply to JSON output types only")
    if listed is not None:
        return _ranked({str(value): value for value in listed})
    if term is None:
        return Language(automaton_from_fsm(output_type))
    if isinstance(term, dsl.CFG):
        return _grammar_language(term.definition, backend)
    return _term_language(output_type, term, style, backend)


def choice_language(choices: Iterable[Any]) -> Language:
    by_text: dict[str, Any] = {}
    for choice in sorted(choices, key=str) if isinstance(choices, set | frozenset) else choices:
        value = choice.value if isinstance(choice, enum.Enum) else choice
        if not _is_plain(value):
            raise ConstraintError(
                f"a choice must be text, a number or a boolean, not {value!r:.60}"
            )
        text = str(value)
        if not text:
            raise ConstraintError("a choice is empty")
        if text in by_text:
            raise ConstraintError(f"duplicate choice {text!r}")
        by_text[text] = value
        limits.CHOICES.check(len(by_text))
    return _ranked(by_text)


def _ranked(by_text: dict[str, Any], is_json: bool = False) -> Language:
    if not by_text:
        raise ConstraintError("the list of choices is empty")
    limits.CHOICES.check(len(by_text))

    def grammar() -> str:  # Only a logits processor needs masks for choices.
        return LLMatcher.grammar_from_regex("|".join(map(regexes.literal, by_text)))

    source = Grammar(grammar, "choices")
    return Language(source, by_text.__getitem__, is_json=is_json, choices=by_text)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _listed_values(kind: Any) -> list[Any] | None:
    """The values of a type that merely lists them; None for any other type."""
    members: Iterable[Any]
    if kind is bool or kind is type(None):
        return [True, False] if kind is bool else [None]
    if isinstance(kind, enum.EnumMeta):
        if not all(_is_plain(member.value) for member in kind):  # type: ignore[var-annotated]
            return None
        members = kind
        if len(_term_of(kind).terms) != len(kind):  # It has functions beside its members.
            return None
    elif utils.is_literal(kind) or utils.is_union(kind):
        members = typing.get_args(kind)
    elif isinstance(kind, dsl.Regex):
        return regexes.literal_alternatives(kind.pattern)
    elif isinstance(kind, dsl.Choice | dsl.Alternatives):
        members = kind.items if isinstance(kind, dsl.Choice) else kind.terms
    else:
        return None
    listed: list[Any] = []
    for member in members:
        value = member.value if isinstance(member, enum.Enum | dsl.String) else member
        inner = [value] if _is_plain(value) else _listed_values(value)
        if inner is None:
            return None
        listed += inner
    return listed


def _schema_of(kind: Any) -> tuple[Any, pydantic.TypeAdapter[Any] | None] | None:
    """The schema of a type that is written as JSON, and the adapter that makes its values."""
    if isinstance(kind, dict):
        return kind, None
    if kind is dict or kind is typing.Dict:  # noqa: UP006
        return _ANY_OBJECT, None
    if isinstance(kind, dsl.JsonSchema):
        return kind.schema, None
    if utils.is_genson_schema_builder(kind):
        return kind.to_schema(), None
    try:
        is_class = utils.is_pydantic_model(kind) or utils.is_dataclass(kind)
        if is_class or utils.is_typed_dict(kind) or typing.is_typeddict(kind) or _is_bounded(kind):
            adapter = pydantic.TypeAdapter(_for_pydantic(kind))
            return adapter.json_schema(), adapter
        is_function = utils.is_callable(kind) and not typing.get_origin(kind)
        if is_function and not hasattr(kind, "__supertype__") and type(kind).__module__ != "typing":
            return utils.get_schema_from_signature(kind), None
    except (pydantic.PydanticUserError, ValueError) as error:
        raise ConstraintError(f"{kind!r:.80} has no JSON Schema: {error}") from error
    return None


def _is_all_json(kind: Any) -> bool:
    """Lists and unions of JSON types are JSON themselves."""
    if utils.is_typing_list(kind) or utils.is_union(kind):
        return all(map(_is_all_json, typing.get_args(kind)))
    return _schema_of(kind) is not None


def _for_pydantic(kind: Any) -> Any:
    """Before Python 3.12, Pydantic takes only the `TypedDict` of typing_extensions."""
    if not typing.is_typeddict(kind):
        return kind
    from typing_extensions import NotRequired, TypedDict  # noqa: UP035

    hints = typing.get_type_hints(kind, include_extras=True)
    fields = {
        name: _for_pydantic(hint) if name in kind.__required_keys__ else NotRequired[hint]
        for name, hint in hints.items()
    }
    return TypedDict(kind.__name__, fields)  # type: ignore[operator]


def _is_bounded(kind: Any) -> bool:
    """Outlines drops the bounds in `Annotated[int, Field(le=5)]`. Their schema keeps them."""
    if typing.get_origin(kind) is typing.Annotated:
        return True
    return not utils.is_literal(kind) and any(map(_is_bounded, typing.get_args(kind)))


def _term_of(output_type: Any) -> Any:
    try:
        return dsl.python_types_to_terms(output_type)
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error).partition(" Please open an issue")[0]
        raise ConstraintError(f"unsupported output type {output_type!r:.80}: {reason}") from None


def _json_language(schema: Any, adapter: Any, style: JsonStyle, backend: str | None) -> Language:
    compiled = compile_schema(schema, style, adapter)
    afterwards = compiled.checked_afterwards
    if choices := compiled.choices():
        return _ranked(choices, is_json=True)
    source: Source
    if backend == "outlines_core":
        whitespace = style.whitespace_pattern and whitespace_regex(style.whitespace_pattern)
        source = core.automaton_from_schema(json.dumps(load_schema(schema)), whitespace)
        afterwards = (*afterwards, "all that outlines_core ignores")
    else:
        source = Grammar(
            LLMatcher.grammar_from_json_schema(compiled.masked), "schema", compiled.samples
        )
    return Language(source, compiled.parse, afterwards, is_json=True)


def _grammar_language(definition: str, backend: str | None) -> Language:
    if backend == "outlines_core":
        raise ConstraintError("the outlines_core backend cannot follow a grammar")
    limits.GRAMMAR_SIZE.check(len(definition))
    try:
        grammar = llguidance.grammar_from("grammar", definition)  # Lark or GBNF.
    except ValueError:
        grammar = llguidance.grammar_from("lark", definition)
    return Language(Grammar(grammar, "grammar"))


def _term_language(output_type: Any, term: Any, style: JsonStyle, backend: str | None) -> Language:
    members: list[CompiledSchema] = []

    def json_parser(kind: Any) -> Callable[[str], Any] | None:
        if not (found := _schema_of(kind)):
            return None
        members.append(compile_schema(found[0], style, found[1]))
        return members[-1].parse

    parse: Callable[[str], Any] = str
    afterwards: set[str] = set()
    try:
        parse = values.Parser(output_type, json_parser)
        afterwards = {name for member in members for name in member.checked_afterwards}
        afterwards |= {"calendar dates"} if parse.has_dates else set()
    except values.Unreadable:
        pass

    def embed(inner: Any) -> dict[str, Any]:
        is_dict = inner == dsl.CFG(grammars.json)
        whitespace = None if is_dict else inner.whitespace_pattern
        own = style if whitespace is None else JsonStyle(style.extra_keys, whitespace)
        compiled = compile_schema(_ANY_OBJECT if is_dict else inner.schema, own)
        if compiled.checked_afterwards and parse is str:
            keyword = compiled.checked_afterwards[0]
            raise ConstraintError(f"{keyword} cannot be enforced in a schema inside a regex term")
        return compiled.masked

    if contains_schema(term):
        if backend == "outlines_core":
            raise ConstraintError("the outlines_core backend cannot mix schemas with other types")
        grammar = LLMatcher.grammar_from_lark(to_lark(term, embed))
        mixed = Grammar(grammar, "output type", lambda: [s for m in members for s in m.samples()])
        return Language(mixed, parse, tuple(sorted(afterwards)), _is_all_json(output_type))

    pattern = to_rust(term)
    source: Source
    if backend == "outlines_core":
        source = core.automaton_from_regex(pattern)
    else:
        source = Grammar(LLMatcher.grammar_from_regex(pattern), "regex", lambda: samples(term))
    return Language(source, parse, tuple(afterwards))

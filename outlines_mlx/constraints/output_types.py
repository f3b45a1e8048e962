"""Every kind of output type, turned into a language."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from types import UnionType
from typing import Annotated, Any, Protocol, TypeAlias

import interegular.fsm
from llguidance import LLMatcher
from outlines.types import dsl

from ..errors import ConstraintError, warn
from ..quotes import Quote
from ..tokens.notation import Delimiters
from .backends import outlines_core
from .backends.fsm import automaton_from_fsm
from .backends.llguidance.matcher import LLGrammar
from .constraint import Constraint, Grammar, Language, Violation, matches
from .grammars import grammar_language
from .python_types import values
from .python_types.choices import choice_language, listed_values, ranked_language
from .python_types.json_types import ANY_OBJECT, JsonType, is_json, json_type
from .python_types.terms import contains_schema, samples, term_of, to_lark, to_rust
from .schema import patterns
from .schema.compiling import (
    CompiledSchema,
    JsonStyle,
    grammar_around,
    load_schema,
    whitespace_regex,
)
from .schema.objects import REPEATED_KEYS
from .schema.quoting import TRIMMED, Quoting

_ANY_TEXT = LLGrammar(LLMatcher.grammar_from_regex("(?s:.*)"), "quote")
_SYNTAX = frozenset("\\[{|*")


class _SchemaBuilder(Protocol):
    def to_schema(self) -> dict[str, Any]: ...


# Type checkers see `Literal[...]`, `Optional[...]` and their like as callables or as unions.
OutputType: TypeAlias = (
    Constraint
    | Callable[..., object]  # A class or a function.
    | UnionType
    | Collection[object]  # Choices, a JSON Schema as a dict, or literal text.
    | float
    | dsl.Term
    | interegular.fsm.FSM
    | _SchemaBuilder
)


def to_language(output_type: Any, style: JsonStyle, backend: str | None) -> Language:
    language = _language(output_type, style, backend)
    spelling = {
        "extra_keys": style.extra_keys or None,
        "whitespace_pattern": style.whitespace_pattern,
    }
    settings = _described(output_type, language) | spelling | {"backend": backend}
    return dataclasses.replace(
        language, settings={name: it for name, it in settings.items() if it is not None}
    )


def _described(output_type: Any, language: Language) -> dict[str, Any]:
    if language.is_quote:
        return {"quote": True}
    if found := json_type(output_type):
        return {"schema": load_schema(found.schema)}
    if language.choices:
        return {"choice": list(language.choices)}
    if isinstance(output_type, interegular.fsm.FSM):
        return {"output type": repr(output_type)}
    match term := term_of(output_type):
        case dsl.Regex():
            return {"regex": term.pattern}
        case dsl.CFG():
            return {"grammar": term.definition}
    return {"output type": term.display_ascii_tree()}


def _language(output_type: Any, style: JsonStyle, backend: str | None) -> Language:
    if output_type is Quote and style == JsonStyle():
        return Language(_ANY_TEXT, for_source=_whole_quote, is_quote=True)
    if found := json_type(output_type):
        if isinstance(output_type, dsl.JsonSchema) and style.whitespace_pattern is None:
            style = JsonStyle(style.extra_keys, output_type.whitespace_pattern)
        return _json_language(found, style, backend)

    if isinstance(output_type, str) and _SYNTAX.intersection(output_type):
        warn(
            "a str as output type is literal text; wrap a pattern in Regex, a schema in JsonSchema"
        )
    is_list = isinstance(output_type, list | tuple | set | frozenset)
    is_fsm = isinstance(output_type, interegular.fsm.FSM)
    listed = None if is_list or is_fsm else listed_values(output_type)
    if isinstance(output_type, dsl.Regex) and listed and len(listed) == 1:
        listed = None  # One literal is forced text, which needs no ranking.
    term = None if is_list or is_fsm or listed is not None else term_of(output_type)
    if style != JsonStyle() and not (term and contains_schema(term)):
        raise ValueError("extra_keys and whitespace_pattern apply to JSON output types only")
    if is_list:
        return choice_language(output_type)
    if listed is not None:
        return ranked_language({str(value): value for value in listed})
    if term is None:
        return Language(automaton_from_fsm(output_type))
    if isinstance(term, dsl.CFG):
        if backend == "outlines_core":
            raise ConstraintError("the outlines_core backend cannot follow a grammar")
        return grammar_language(term.definition)
    return _term_language(output_type, term, style, backend)


def _json_language(kind: JsonType, style: JsonStyle, backend: str | None) -> Language:
    compiled = CompiledSchema(kind, style)
    afterwards = compiled.checked_afterwards
    for_source = _for_source(style, [compiled], lambda held: _json_language(kind, held, backend))
    if not (style.syntax or for_source) and (choices := compiled.choices()):
        return dataclasses.replace(
            ranked_language(choices, is_json=True), parse_foreign=compiled.parse
        )
    grammar: Grammar
    if backend == "outlines_core":
        if for_source:
            raise ConstraintError("the outlines_core backend cannot hold a quote to its source")
        whitespace = style.whitespace_pattern and whitespace_regex(style.whitespace_pattern)
        grammar = outlines_core.automaton_from_schema(load_schema(kind.schema), whitespace)
        afterwards = (*afterwards, "all that outlines_core ignores")
    else:
        grammar = compiled.grammar
    return Language(
        grammar,
        compiled.parse,
        afterwards,
        is_json=True,
        transcriber=compiled.transcriber,
        for_source=for_source,
        has_quotes=compiled.has_quotes,
        has_free_keys=compiled.has_free_keys,
    )


def _for_source(
    style: JsonStyle, schemas: Iterable[CompiledSchema], compile: Callable[[JsonStyle], Language]
) -> Callable[[str], Language] | None:
    """What can be quoted decides which keys and branches are possible, so all is compiled anew.

    The latest is kept, for the samples of one prompt.
    """
    if style.source is not None or not any(each.has_quotes for each in schemas):
        return None
    return functools.lru_cache(1)(lambda source: compile(dataclasses.replace(style, source=source)))


def _whole_quote(source: str) -> Language:
    bare = Delimiters("", "")
    terminal = f"{Quoting('words', source).terminal(bare)} & {patterns.terminal(TRIMMED, bare)}"
    lark = LLMatcher.grammar_from_lark(f"start: QUOTE\nQUOTE: {terminal}")
    return Language(LLGrammar(lark, "quote", rules_end=True, quoted=len(source)), is_quote=True)


def _term_language(
    output_type: object, term: dsl.Term, style: JsonStyle, backend: str | None
) -> Language:
    members = _NestedSchemas(style)
    parser = values.Parser(output_type, members.parser)
    parse = parser if parser.is_readable else str
    afterwards = {"calendar dates"} if parser.is_readable and parser.has_dates else set()
    grammar: Grammar
    held = None
    if contains_schema(term):
        if backend == "outlines_core":
            raise ConstraintError("the outlines_core backend cannot mix schemas with other types")
        start = to_lark(term, members.rule_of)
        unmasked = {name for each in members for name in each.checked_afterwards}
        if not parser.is_readable:
            # Nothing here can be checked. With a key twice, a document is still valid.
            unmasked.discard(REPEATED_KEYS)
            if unmasked:
                raise ConstraintError(f"{min(unmasked)} cannot be enforced inside a regex term")
        afterwards |= unmasked
        grammar = grammar_around(list(members), start, "output type", is_json(output_type))
        held = _for_source(
            style, members, lambda it: _term_language(output_type, term, it, backend)
        )
    elif backend == "outlines_core":
        grammar = outlines_core.automaton_from_regex(to_rust(term))
    else:
        compiled = LLMatcher.grammar_from_regex(to_rust(term))
        grammar = LLGrammar(compiled, "regex", lambda: samples(term))
    return Language(
        grammar,
        parse,
        tuple(sorted(afterwards)),
        is_json(output_type),
        for_source=held,
        has_quotes=any(each.has_quotes for each in members),
        parse_foreign=_foreign_parser(output_type, grammar, parse),
        has_free_keys=parser.has_dicts or any(each.has_free_keys for each in members),
    )


def _foreign_parser(
    output_type: Any, grammar: Grammar, parse: Callable[[str], Any]
) -> Callable[[str], Any]:
    """Outlines spells lists and unions of JSON types in one way. Pydantic reads all the others."""

    @functools.cache
    def whole() -> CompiledSchema:
        kind = json_type(Annotated[output_type, "as one schema"])
        assert kind is not None
        return CompiledSchema(kind, JsonStyle())

    return lambda text: parse(text) if matches(grammar, text.encode()) else whole().parse(text)


class _NestedSchemas:
    """The JSON types within another type, each compiled once for both its mask and its parser."""

    def __init__(self, style: JsonStyle) -> None:
        self._style = style
        self._compiled: list[tuple[dsl.Term, CompiledSchema]] = []

    def __iter__(self) -> Iterator[CompiledSchema]:
        return (compiled for _, compiled in self._compiled)

    def parser(self, kind: object) -> Callable[[str], Any] | None:
        if not (found := json_type(kind)):
            return None
        compiled = self._add(term_of(kind), found)

        def parse(text: str) -> Any:
            # Parsers overlook extra keys, so in a union the first class would claim any object.
            if len(self._compiled) > 1 and not matches(compiled.grammar, text.encode()):
                raise Violation("the output is of another type")
            return compiled.parse(text)

        return parse

    def rule_of(self, term: dsl.Term) -> str:
        known = (each for other, each in self._compiled if _spelling(other) == _spelling(term))
        kind = JsonType(getattr(term, "schema", ANY_OBJECT))
        return (next(known, None) or self._add(term, kind)).start

    def _add(self, term: dsl.Term, kind: JsonType) -> CompiledSchema:
        style = self._style
        if (whitespace := getattr(term, "whitespace_pattern", None)) is not None:
            style = dataclasses.replace(style, whitespace_pattern=whitespace)
        self._compiled.append((term, CompiledSchema(kind, style, f"json{len(self._compiled)}")))
        return self._compiled[-1][1]


def _spelling(term: dsl.Term) -> tuple[str | None, str | None]:
    """A `JsonSchema` equals one with other whitespace, or with its keys in another order."""
    return getattr(term, "schema", None), getattr(term, "whitespace_pattern", None)

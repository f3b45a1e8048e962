"""Every kind of output type, turned into a language."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import interegular.fsm
from llguidance import LLMatcher
from outlines import grammars
from outlines.types import dsl

from ..errors import ConstraintError, warn
from . import core, values
from .choices import choice_language, listed_values, ranked_language
from .constraint import Language, Source
from .fsm import automaton_from_fsm
from .grammars import grammar_language
from .guidance import Grammar
from .json_types import ANY_OBJECT, is_json, schema_of
from .schemas import CompiledSchema, JsonStyle, compile_schema, load_schema, whitespace_regex
from .terms import contains_schema, samples, term_of, to_lark, to_rust

_SYNTAX = frozenset("\\[{|*")


def to_language(output_type: Any, style: JsonStyle, backend: str | None) -> Language:
    if found := schema_of(output_type):
        if isinstance(output_type, dsl.JsonSchema) and style.whitespace_pattern is None:
            style = JsonStyle(style.extra_keys, output_type.whitespace_pattern)
        return _json_language(*found, style, backend)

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


def _json_language(schema: Any, adapter: Any, style: JsonStyle, backend: str | None) -> Language:
    compiled = compile_schema(schema, style, adapter)
    afterwards = compiled.checked_afterwards
    if choices := compiled.choices():
        return ranked_language(choices, is_json=True)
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


def _term_language(output_type: Any, term: Any, style: JsonStyle, backend: str | None) -> Language:
    members: list[CompiledSchema] = []

    def json_parser(kind: Any) -> Callable[[str], Any] | None:
        if not (found := schema_of(kind)):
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
        compiled = compile_schema(ANY_OBJECT if is_dict else inner.schema, own)
        if compiled.checked_afterwards and parse is str:
            keyword = compiled.checked_afterwards[0]
            raise ConstraintError(f"{keyword} cannot be enforced in a schema inside a regex term")
        return compiled.masked

    if contains_schema(term):
        if backend == "outlines_core":
            raise ConstraintError("the outlines_core backend cannot mix schemas with other types")
        grammar = LLMatcher.grammar_from_lark(to_lark(term, embed))
        mixed = Grammar(grammar, "output type", lambda: [s for m in members for s in m.samples()])
        return Language(mixed, parse, tuple(sorted(afterwards)), is_json(output_type))

    pattern = to_rust(term)
    source: Source
    if backend == "outlines_core":
        source = core.automaton_from_regex(pattern)
    else:
        source = Grammar(LLMatcher.grammar_from_regex(pattern), "regex", lambda: samples(term))
    return Language(source, parse, tuple(afterwards))

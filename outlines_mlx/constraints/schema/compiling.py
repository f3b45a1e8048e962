"""JSON Schemas as languages: a mask for what can be masked, and a check for the rest."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from llguidance import LLMatcher

from ... import limits
from ...errors import ConstraintError, warn
from ...results.json_spans import pointer_to
from ...tokens.notation import Syntax
from .. import regexes
from ..backends.llguidance.depth import depth_of
from ..backends.llguidance.matcher import LLGrammar
from ..constraint import Violation
from ..python_types.json_types import JsonType
from ..transcriber import Transcriber
from .arguments import ArgumentsGrammar, Parameters
from .cases import Simplifier
from .deadline import Deadline
from .dialects import Node, SchemaDocument
from .drafts import KEYWORDS
from .grammar import SchemaGrammar
from .rules import Rules
from .validation import Validator

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description"}
# The parts of Pydantic that check no more than their JSON Schema says.
_SCHEMA_SAYS_ALL = {
    *("any", "bool", "enum", "float", "int", "literal", "none", "str"),
    *("dict", "frozenset", "list", "set", "tuple", "typed-dict", "typed-dict-field"),
    *("default", "definition-ref", "definitions", "nullable", "tagged-union", "union"),
    *("dataclass", "dataclass-args", "dataclass-field", "model", "model-field", "model-fields"),
}


@dataclass(frozen=True)
class JsonStyle:
    extra_keys: bool = False
    whitespace_pattern: str | None = None
    # If the document is the arguments of a tool call: how the model spells those.
    syntax: Syntax | None = None
    # What quotes are held to.
    source: str | None = None


class CompiledSchema:
    """The names of its `rules` begin with `prefix`. `start` is the rule of the whole document."""

    def __init__(self, kind: JsonType, style: JsonStyle, prefix: str = "json") -> None:
        schema = load_schema(kind.schema)
        whitespace = style.whitespace_pattern and whitespace_regex(style.whitespace_pattern)
        try:
            deadline = Deadline()
            document = SchemaDocument(schema, deadline, style.source)
            self.has_quotes, self.quoted = document.has_quotes, len(style.source or "")
            self._validator = Validator(document)
            simplifier = Simplifier(document, self._validator, deadline)
            self.transcriber: Callable[[], Transcriber] | None = None
            if syntax := style.syntax:
                grammar: SchemaGrammar = ArgumentsGrammar(simplifier, syntax)
                cases = simplifier.cases((document.root,)) if syntax.members else []
                parameters = Parameters(cases, simplifier, self._validator)
                self.transcriber = functools.partial(Transcriber, syntax, parameters)
            else:
                grammar = SchemaGrammar(simplifier, Rules(prefix, whitespace), style.extra_keys)
            self.start = grammar.write((document.root,))
        except RecursionError:
            raise ConstraintError("the schema's $ref chain is too long") from None
        if (
            isinstance(schema, dict)
            and KEYWORDS.isdisjoint(schema)
            and schema.keys() - _ANNOTATIONS
        ):
            warn(
                "the schema has no keyword such as type or properties, so it allows any JSON; "
                'of a tool or a response format, pass the "parameters" or the "schema"'
            )
        if kind.adapter and _has_validators(kind.adapter.core_schema):
            grammar.unmasked.add("validators")
        self.rules = grammar.rules
        self.checked_afterwards = tuple(sorted(grammar.unmasked))
        self._kind = kind
        self._is_json = not (syntax and syntax.members)
        self.has_free_keys = self._is_json and grammar.has_free_keys
        self._patterns = list(grammar.patterns)
        self._root = document.root
        while isinstance(self._root, Node) and "$ref" in self._root:
            self._root = document.targets[self._root["$ref"]]

    def parse(self, text: str) -> Any:
        document = self._validator.parse(text)
        try:
            value = self._kind.adapter.validate_json(text) if self._kind.adapter else document
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            pointer = pointer_to(first["loc"])
            where = pointer or "the root"
            raise Violation(f"a validator fails at {where}: {first['msg']}", pointer) from None
        return value if self._kind.makes_value else document

    def choices(self) -> dict[str, Any]:
        """Text to value, if the whole document is one of an `enum` of scalars."""
        members = self._root.get("enum", ()) if isinstance(self._root, Node) else ()
        choices = {}
        if not any(isinstance(member, dict | list) for member in members):
            for text in (json.dumps(member, ensure_ascii=False) for member in members):
                with contextlib.suppress(Violation):
                    choices[text] = self.parse(text)
        return choices

    @functools.cached_property
    def grammar(self) -> LLGrammar:
        return grammar_around([self], self.start, "schema", self._is_json)

    def samples(self) -> list[str]:
        """Strings that match the schema's patterns, as JSON writes them between quotes."""
        texts = (text for pattern in self._patterns for text in regexes.samples(pattern))
        return [json.dumps(text, ensure_ascii=False)[1:-1] for text in texts]


def grammar_around(
    schemas: list[CompiledSchema], start: str, what: str, is_json: bool
) -> LLGrammar:
    """The grammar of the Lark expression `start`, which uses the rules of `schemas`."""

    def lark(hinted: bool) -> str:
        return "\n".join([f"start: {start}", *(each.rules.text(hinted) for each in schemas)])

    def hinted_text() -> str:
        return LLMatcher.grammar_from_lark(lark(hinted=True))

    def samples() -> list[str]:
        return [sample for each in schemas for sample in each.samples()]

    plain = lark(hinted=False)
    limits.RULE_CHAIN.check(depth_of(plain))
    grammar = functools.partial(
        LLGrammar, what=what, samples=samples, rules_end=True, quoted=schemas[0].quoted
    )
    hinted = grammar(hinted_text) if is_json else None
    return grammar(LLMatcher.grammar_from_lark(plain), hinted=hinted)


def load_schema(schema: Any) -> Any:
    """A schema given as JSON text or as data, as a private copy within the limits."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        limits.SCHEMA_SIZE.check(len(text))
        loaded = json.loads(text)
    except RecursionError:
        limits.SCHEMA_DEPTH.check(limits.SCHEMA_DEPTH.most + 1)
    except ConstraintError:
        raise
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema is not JSON: {error}") from None
    level, depth = [loaded], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        limits.SCHEMA_DEPTH.check(depth)
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return loaded


def whitespace_regex(pattern: str) -> str:
    rust = regexes.to_rust(pattern, within=regexes.JSON_WHITESPACE)
    if regexes.NOTHING in rust:
        raise ConstraintError(f"whitespace_pattern {pattern!r} matches more than JSON whitespace")
    return rust


def _has_validators(core_schema: Any) -> bool:
    """Whether Pydantic may refuse a document that passes its schema."""
    return any(
        node["type"] not in _SCHEMA_SAYS_ALL
        or node.get("post_init")
        or node.get("custom_init")
        or not _are_strings(node.get("keys_schema", {"type": "str"}))
        for node in _objects_in(core_schema, skip=("serialization", "metadata"))
        if isinstance(node.get("type"), str)
    )


def _are_strings(keys: dict[str, Any]) -> bool:
    """Pydantic converts other keys from their text, and its schema does not say which it can."""
    listed = keys.get("expected") or [each.value for each in keys.get("members", ())]
    return keys["type"] in ("str", "any") or {type(each) for each in listed} == {str}


def _objects_in(tree: Any, skip: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        is_node = isinstance(tree.get("type"), str)
        tree = [value for key, value in tree.items() if not (is_node and key in skip)]
    if isinstance(tree, list | tuple):
        for child in tree:
            yield from _objects_in(child, skip)

"""Output types that merely list their values, which are ranked whole instead of masked."""

import enum
import typing
from collections.abc import Collection, Iterable
from typing import Any

from llguidance import LLMatcher
from outlines.types import dsl, utils

from ... import limits
from ...errors import ConstraintError
from .. import regexes
from ..backends.llguidance.matcher import LLGrammar
from ..constraint import Language
from .terms import children, term_of


def choice_language(choices: Collection[object]) -> Language:
    limits.CHOICES.check(len(choices))
    by_text: dict[str, Any] = {}
    for choice in sorted(choices, key=str) if isinstance(choices, set | frozenset) else choices:
        value = choice.value if isinstance(choice, enum.Enum) else choice
        if not _is_plain(value) or value != value:  # NaN is how a table marks a missing label.
            raise ConstraintError(
                f"a choice must be text, a number or a boolean, not {value!r:.60}"
            )
        text = str(value)
        if not text:
            raise ConstraintError("a choice is empty")
        if text in by_text:
            raise ConstraintError(f"duplicate choice {text!r}")
        by_text[text] = value
    return ranked_language(by_text)


def ranked_language(by_text: dict[str, Any], is_json: bool = False) -> Language:
    if not by_text:
        raise ConstraintError("the list of choices is empty")
    limits.CHOICES.check(len(by_text))

    def lark() -> str:  # Only a logits processor needs masks for choices.
        return LLMatcher.grammar_from_regex("|".join(map(regexes.literal, by_text)))

    grammar = LLGrammar(lark, "choices")
    return Language(grammar, by_text.__getitem__, is_json=is_json, choices=by_text)


def listed_values(kind: object) -> list[Any] | None:
    """The values of a type that merely lists them; None for any other type."""
    members: Iterable[Any]
    if kind is bool or kind is type(None):
        return [True, False] if kind is bool else [None]
    if isinstance(kind, enum.EnumMeta):
        members = list(kind)
        if not all(_is_plain(member.value) for member in members):
            return None
        if len(children(term_of(kind))) != len(kind):  # It has functions beside its members.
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
        inner = [value] if _is_plain(value) else listed_values(value)
        if inner is None:
            return None
        listed += inner
    return listed


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)

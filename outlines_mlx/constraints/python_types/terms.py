"""Terms of Outlines' regex DSL, as a Rust regex or, when they hold schemas, a Lark grammar."""

from collections.abc import Callable

from outlines import grammars, types
from outlines.types import dsl

from ... import limits
from ...errors import ConstraintError
from .. import regexes
from ..schema.numbers import MAGNITUDE
from .json_types import backported


def term_of(output_type: object) -> dsl.Term:
    try:
        term = dsl.python_types_to_terms(backported(output_type))
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error).partition(" Please open an issue")[0]
        raise ConstraintError(f"unsupported output type {output_type!r:.80}: {reason}") from None
    return term if isinstance(output_type, dsl.Term) else _with_empty_lists(term)


def _with_empty_lists(term: dsl.Term) -> dsl.Term:
    """Outlines gives `list[X]` and `tuple[X, ...]` at least one item, which a model must invent."""
    match term:
        case dsl.Sequence([dsl.String("[" | "("), item, dsl.KleeneStar() as more, closing]):
            items = dsl.Sequence([_with_empty_lists(item), _with_empty_lists(more)])
            return dsl.Sequence([term.terms[0], dsl.Optional(items), closing])
        case dsl.Sequence(parts) | dsl.Alternatives(parts):
            return type(term)(list(map(_with_empty_lists, parts)))
        case dsl.KleeneStar(part) | dsl.Optional(part):
            return type(term)(_with_empty_lists(part))
    return term


def contains_schema(term: dsl.Term) -> bool:
    return _is_schema(term) or any(map(contains_schema, children(term)))


def to_rust(term: dsl.Term) -> str:
    """Each pattern is translated on its own, so its flags and anchors stay its own."""
    if term is types.number:  # Its own pattern has endless digits, and numbers beyond any float.
        return f"[+-]?(?:{MAGNITUDE})"
    if isinstance(term, dsl.Regex):
        return regexes.to_rust(term.pattern)
    if isinstance(term, dsl.String):
        return regexes.literal(term.value) or "(?:)"
    return _combine(term, [f"(?:{to_rust(child)})" for child in children(term)], "")


def samples(term: dsl.Term) -> list[str]:
    return regexes.samples(term.pattern if isinstance(term, dsl.Regex) else dsl.to_regex(term))


def to_lark(term: dsl.Term, rule_of: Callable[[dsl.Term], str]) -> str:
    """An expression for `term`. `rule_of` names the rule for a JSON term within it."""
    if _is_schema(term):
        return rule_of(term)
    if not contains_schema(term):
        return f"/{to_rust(term)}/"
    return _combine(term, [f"({to_lark(child, rule_of)})" for child in children(term)], " ")


def _is_schema(term: dsl.Term) -> bool:
    # Outlines turns a bare `dict` into its JSON grammar.
    return isinstance(term, dsl.JsonSchema) or term == dsl.CFG(grammars.json)


def children(term: dsl.Term) -> list[dsl.Term]:
    if isinstance(term, dsl.Choice):
        return [dsl.python_types_to_terms(item) for item in term.items]
    return [term.term] if hasattr(term, "term") else getattr(term, "terms", [])


def _combine(term: dsl.Term, parts: list[str], gap: str) -> str:
    """Regexes and Lark share these operators."""
    if isinstance(term, dsl.Sequence):
        return gap.join(parts)
    if isinstance(term, dsl.Alternatives | dsl.Choice) and parts:
        return "|".join(parts)
    most: int | None
    match term:
        case dsl.KleeneStar():
            return parts[0] + "*"
        case dsl.KleenePlus():
            return parts[0] + "+"
        case dsl.Optional():
            return parts[0] + "?"
        case dsl.QuantifyExact():
            least, most = term.count, term.count
        case dsl.QuantifyMinimum() | dsl.QuantifyMaximum() | dsl.QuantifyBetween():
            least, most = getattr(term, "min_count", 0), getattr(term, "max_count", None)
        case _:
            raise ConstraintError(f"{term!r:.60} cannot be part of a regex")
    limits.REPETITIONS.check(most or least)
    return f"{parts[0]}{{{least},{'' if most is None else most}}}"

"""Grammars that users write, in Lark or GBNF."""

import re

from llguidance import LLMatcher

from .. import limits
from ..errors import ConstraintError
from .backends.llguidance.depth import QUOTED, depth_of
from .backends.llguidance.matcher import LLGrammar
from .constraint import Language
from .gbnf.lark import to_lark

_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)
# Ignored text may also come first, as in Lark itself.
_LARK_OPTIONS = '\n%llguidance {"allow_initial_skip": true}'
_LARK_START = re.compile(r"^\s*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)


def grammar_language(definition: str) -> Language:
    if not isinstance(definition, str):
        raise ConstraintError(f"a grammar must be a str, not {type(definition).__name__}")
    limits.GRAMMAR_SIZE.check(len(definition))
    is_gbnf = bool(_GBNF_RULE.search(definition)) and not _LARK_START.search(definition)
    if is_gbnf:
        definition = to_lark(definition)
    limits.RULE_CHAIN.check(depth_of(definition))
    names_tokens = "<" in QUOTED.sub("", definition)  # As in <|im_start|> or <[7]>.
    text = LLMatcher.grammar_from_lark(definition + _LARK_OPTIONS)
    return Language(LLGrammar(text, "grammar", names_tokens=names_tokens, rules_end=is_gbnf))

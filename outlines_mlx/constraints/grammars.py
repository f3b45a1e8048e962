"""Grammars that users write, in Lark or GBNF."""

import re

from llguidance import LLMatcher

from .. import limits
from ..errors import ConstraintError
from .backends.llguidance.matcher import Grammar
from .constraint import Language
from .gbnf.lark import to_lark

_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)
# In Lark, a < outside strings, comments and regexes names a token: <|im_start|> or <[7]>.
_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\]|\\.)+/')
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
    names_tokens = "<" in _QUOTED.sub("", definition)
    text = LLMatcher.grammar_from_lark(definition + _LARK_OPTIONS)
    return Language(Grammar(text, "grammar", names_tokens=names_tokens, rules_end=is_gbnf))

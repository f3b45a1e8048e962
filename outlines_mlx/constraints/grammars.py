"""Grammars that users write, in Lark or GBNF."""

import re

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from .. import limits
from ..errors import ConstraintError
from .backends.llguidance.matcher import Grammar
from .constraint import Language

_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)
# In Lark, a < outside strings, comments and regexes names a token: <|im_start|> or <[7]>.
_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\]|\\.)+/')


def grammar_language(definition: str) -> Language:
    if not isinstance(definition, str):
        raise ConstraintError(f"a grammar must be a str, not {type(definition).__name__}")
    limits.GRAMMAR_SIZE.check(len(definition))
    if _GBNF_RULE.search(definition):
        try:
            definition = any_to_lark(definition)
        except Exception as error:  # It raises no more specific kind.
            raise ConstraintError(f"bad GBNF grammar: {str(error)[:400]}") from None
    names_tokens = "<" in _QUOTED.sub("", definition)
    text = LLMatcher.grammar_from_lark(definition)
    return Language(Grammar(text, "grammar", names_tokens=names_tokens))

"""The faults of llguidance that are worked around. When a test fails, delete its workaround."""

import json
import subprocess
import sys

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from outlines_mlx.constraints.backends.llguidance import matcher
from outlines_mlx.tokens.vocabulary import BYTES, allows


def plain(schema):
    grammar = LLMatcher.grammar_from_json_schema(schema)
    return LLMatcher(matcher._tokenizer(BYTES), grammar, log_level=0)


def takes(schema, text):
    state = plain(schema)
    return state.try_consume_tokens(list(text.encode())) == len(text) and state.is_accepting()


def lark(grammar):
    return LLMatcher(matcher._tokenizer(BYTES), LLMatcher.grammar_from_lark(grammar), log_level=0)


def test_large_steps_are_kept_from_it_because_its_remainders_overflow():
    assert not takes({"type": "integer", "multipleOf": 500_000_000}, "500000000")


def test_far_bounds_are_kept_from_it_because_it_counts_in_doubles():
    assert not takes({"type": "integer", "maximum": 2**53 + 1}, str(2**53 + 1))


def test_steps_that_divide_one_are_kept_from_it_because_it_forces_zeros():
    assert not takes({"type": "number", "multipleOf": 0.25}, "0.5")


def test_a_terminal_is_tried_out_because_it_compiles_what_it_cannot_follow():
    words = r"/(\S+\s+){0,9}\S+/ & /.{0,3000}/"
    assert (
        not lark(f"start: T\nT: {words}").is_error()
        and matcher.probe_terminal(words) == "too complex"
    )


def test_a_terminal_is_tried_out_because_it_leads_into_an_empty_one():
    assert allows(lark('start: "x" T | "y"\nT: /a+/ & /b+/').compute_bitmask(), ord("x"))
    assert matcher.probe_terminal("/a+/ & /b+/") == "empty"


def test_gbnf_is_not_left_to_its_converter_because_that_makes_greedy_terminals():
    state = lark(gbnf_to_lark('root ::= many "ab"\nmany ::= "a"+'))
    assert state.try_consume_tokens(list(b"aab")) < 3


def test_every_call_is_checked_because_a_failed_matcher_looks_finished():
    state = plain({"const": 1})
    assert not state.consume_token(ord("x"))
    assert allows(state.compute_bitmask(), BYTES.end_tokens[0])


def test_masks_are_computed_along_a_text_because_nothing_else_renews_the_budget(model, monkeypatch):
    monkeypatch.setattr(matcher, "_TOKENS_PER_BUDGET", 10**9)
    with pytest.raises(matcher.TooComplexError):
        model.compile({"type": "string", "maxLength": 50_001}).accepts(json.dumps("word " * 8000))


def test_a_refused_token_is_probed_because_an_exhausted_lexer_reports_no_error():
    state = plain({"type": "integer", "minimum": -1_000_000, "multipleOf": 86_400})
    state.compute_bitmask()
    assert state.try_consume_tokens(list(b"-172800")) < 7 and not state.is_error()


def test_the_byte_ff_is_hidden_because_it_takes_that_for_a_control_token():
    spellings = matcher._TokenizerAdapter(BYTES)
    spellings.tokens = [*BYTES.spellings, b"\xffa"]
    assert LLTokenizer(TokenizerWrapper(spellings)).is_special_token(257)


def test_depth_is_limited_because_a_long_chain_of_rules_overflows_its_stack():
    program = """if True:
        import resource
        from llguidance import LLMatcher
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        rules = "".join(f'r{n}: "a" r{n + 1}?\\n' for n in range(100_000))
        LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f'start: r0\\n{rules}r100000: "b"'))
    """
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode < 0

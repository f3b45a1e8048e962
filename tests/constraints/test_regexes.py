"""Regexes and FSMs mean what they mean to Python, or are refused by name."""

import itertools
import re

import interegular
import outlines
import pytest
from hypothesis import given
from hypothesis import strategies as st
from outlines.types import Regex

from outlines_mlx import ConstraintError
from outlines_mlx.constraints import regexes

ALPHABET = "ab1 é\n"
STRINGS = ["".join(each) for size in range(4) for each in itertools.product(ALPHABET, repeat=size)]
ATOMS = ["a", "b", "1", " ", "é", "ab", ".", "[ab]", "[^a]", "[a-é]"]


def patterns(atoms):
    quantifiers = st.sampled_from(["?", "*", "+", "{2}", "{1,2}", "{,2}"])
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: (
            st.tuples(inner, inner).map("".join)
            | st.tuples(inner, inner).map(lambda pair: "({}|{})".format(*pair))
            | st.tuples(inner, quantifiers).map(lambda pair: "(?:{}){}".format(*pair))
        ),
        max_leaves=5,
    )


@given(
    patterns(
        [*ATOMS, r"\d", r"\w", r"\s", r"\W", r"[^\d\s]", "(?i:É)", "(?s:.)", "a+?", "(?i:[^A])"]
    ),
    st.integers(0, 99),
)
def test_a_regex_admits_exactly_what_python_matches(model, pattern, seed):
    constraint = model.compile(Regex(pattern))
    assert [s for s in STRINGS if constraint.accepts(s)] == [
        s for s in STRINGS if re.fullmatch(pattern, s)
    ]
    result = model.complete(
        "?", constraint, temperature=1.0, seed=seed, max_tokens=8, on_limit="close"
    )
    assert re.fullmatch(pattern.replace(r"[^\d", "[^0-9"), result.value)


@given(patterns(ATOMS), st.integers(0, 99))
def test_both_explicit_automata_admit_exactly_what_python_matches(model, pattern, seed):
    fsm = interegular.parse_pattern(pattern).to_fsm()
    core = outlines.Generator(model, Regex(pattern), backend="outlines_core").logits_processor
    expected = [text for text in STRINGS if re.fullmatch(pattern, text)]
    for constraint in (model.compile(fsm), core.constraint):
        assert [text for text in STRINGS if constraint.accepts(text)] == expected
        result = model.complete(
            "?", constraint, temperature=1.0, seed=seed, max_tokens=8, on_limit="close"
        )
        assert re.fullmatch(pattern, result.value)


def test_fsms_can_be_subtracted(model):
    identifier = interegular.parse_pattern("[a-zé]{1,3}").to_fsm()
    constraint = model.compile(identifier - interegular.parse_pattern("if|for|é").to_fsm())
    assert [constraint.accepts(text) for text in ("i", "if", "iff", "é", "éa")] == [1, 0, 1, 0, 1]
    with pytest.raises(ConstraintError, match="nothing can satisfy"):
        model.compile(identifier - identifier)


def test_anything_else_covers_all_of_unicode_but_what_is_named(sentencepiece_model):
    constraint = sentencepiece_model.compile(interegular.parse_pattern("[^日🦩a]").to_fsm())
    assert not any(map(constraint.accepts, "日🦩a"))
    assert all(map(constraint.accepts, "旦本🦪b\x00\ud7ff\U0010ffff"))


def test_an_fsm_fast_forwards_canonical_tokens(sentencepiece_model):
    fsm = interegular.parse_pattern("The answer is definitely [12]").to_fsm()
    result = sentencepiece_model.complete("?", fsm)
    assert [(t.text, t.forced) for t in result.tokens[:3]] == [
        ("The", 1),
        (" answer", 1),
        (" is", 1),
    ]
    stepped = sentencepiece_model.complete("?", fsm, fast_forward=False)
    assert [t.id for t in stepped.tokens] == [t.id for t in result.tokens]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\d", "7", "７"),
        (r"\D", "７", "7"),
        (r"\w+", "naïve_日本", "a-b"),
        (r"\s", "\x1c", "\u200b"),
        (r"(?a)\w", "a", "é"),
        (r"^a|b$", "b", "b\n"),
        (r"\A(a)\Z", "a", "aa"),
        (r"\p{Lu}[\p{Greek}x]", "Éλ", "éλ"),
        (r"(?<name>a)\z", "a", ""),
        (r"(?x) a \  b  # comment", "a b", "ab"),
        (r"[]/\[]\<{", "/<{", "a<{"),
        (r"a|", "", "b"),
    ],
)
def test_the_dialect(model, pattern, good, bad):
    constraint = model.compile(Regex(pattern))
    assert constraint.accepts(good) and not constraint.accepts(bad)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"a(?=b)", "lookahead"),
        (r"(?<!a)b", "lookbehind"),
        (r"(a)\1", "backreference"),
        (r"\ba", "word boundary"),
        (r"a$b", "anchor"),
        (r"(^a)+", "anchor"),
        (r"a++", "possessive"),
        (r"(?>a)", "atomic"),
        (r"[[:alpha:]]", "POSIX"),
        (r"ab(c", "position 2"),
        (r"\p{Nonsense}", "Unicode property"),
        (r"a[^\s\S]", "nothing can satisfy"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, pattern, message):
    with pytest.raises(ConstraintError, match=message):
        model.compile(Regex(pattern))


@pytest.mark.parametrize(
    ("pattern", "strings"),
    [
        (r"(New\ York|New\ York\ City)", ["New York", "New York City"]),
        ("((True|False))", ["True", "False"]),
        (r"((1)|(10)|(1\.5))", ["1", "10", "1.5"]),
        ("a|b", ["a", "b"]),
        ("(a|b)c", None),
        ("(a|b)(c|d)", None),
        (r"a|\d", None),
        ("a|b*", None),
        ("(?i)a|b", None),
    ],
)
def test_an_alternation_of_literals_is_recognised(pattern, strings):
    assert regexes.literal_alternatives(pattern) == strings


@pytest.mark.parametrize(
    ("pattern", "longest"),
    [
        ("[a-z]+ing", 3),
        ("(?s).*</answer>", 9),
        (r".*Answer: \d", 9),
        ("(a[a-z]*ing|b[a-z]*ed)!", 4),
    ],
)
def test_closing_finds_a_literal_that_the_loop_before_it_also_matches(model, pattern, longest):
    for constraint in (Regex(pattern), interegular.parse_pattern(pattern).to_fsm()):
        result = model.complete("?", constraint, max_tokens=3, on_limit="close")
        assert re.fullmatch(pattern, result.value)
        assert sum(len(token.bytes) for token in result.tokens[3:]) <= longest + 2


def test_pythons_private_parser_has_the_shape_that_is_relied_on():
    assert regexes.to_rust("a(b|cd){2,}?") == "a(?:(?:b|cd)){2,}"

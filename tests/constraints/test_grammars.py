"""GBNF derives what it derives in llama.cpp, and Lark's ignored text may come first."""

import itertools
import random

import pytest
from outlines.types import CFG

from outlines_mlx import ConstraintError

LONGEST = 4
TEXTS = [
    "".join(each) for size in range(LONGEST + 1) for each in itertools.product("abé", repeat=size)
]
ATOMS = {
    '"a"': {"a"},
    '"ab"': {"ab"},
    '"éa"': {"éa"},
    '""': {""},
    "[ab]": {"a", "b"},
    "[^a]": {"b", "é"},
}
REPEATS = {
    "{2,}": (2, LONGEST),
    "{0}": (0, 0),
    "?": (0, 1),
    "*": (0, LONGEST),
    "+": (1, LONGEST),
    "{2}": (2, 2),
    "{1,2}": (1, 2),
}


def joined(left, right):
    return {a + b for a in left for b in right if len(a + b) <= LONGEST}


def expression(chance, names, depth):
    """GBNF, and a function from the short strings of each rule to its own."""
    kind = chance.choice(["atom", "rule", "pair", "pair", "either", "repeat"][: 6 if depth else 2])
    if kind == "rule" and names:
        name = chance.choice(names)
        return name, lambda rules: rules[name]
    if kind in ("atom", "rule"):
        atom = chance.choice(list(ATOMS))
        return atom, lambda rules: ATOMS[atom]
    (one, ones), (other, others) = (expression(chance, names, depth - 1) for _ in range(2))
    if kind == "pair":
        return f"{one} {other}", lambda rules: joined(ones(rules), others(rules))
    if kind == "either":
        return f"({one} | {other})", lambda rules: ones(rules) | others(rules)
    operator = chance.choice(list(REPEATS))
    least, most = REPEATS[operator]

    def repeated(rules):
        powers = itertools.accumulate([ones(rules)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({one}){operator}", repeated


@pytest.mark.parametrize("seed", range(60))
def test_a_random_grammar_accepts_exactly_the_strings_that_it_derives(model, seed):
    chance, names = random.Random(seed), ["root", "start", "my-rule"]
    lines, meanings = [], {}
    for index, name in enumerate(names):
        # With an odd seed rules may be recursive, and only the root is sure to end.
        first = expression(chance, names if seed % 2 else names[index + 1 :], 3)
        second = expression(chance, names if index and seed % 2 else [], 1)
        lines.append(f"{name} ::= {first[0]}\n  | {second[0]}")
        meanings[name] = first[1], second[1]
    derived, before = {name: set() for name in names}, None
    while derived != before:
        before, derived = derived, {n: a(derived) | b(derived) for n, (a, b) in meanings.items()}
    constraint = model.compile(CFG("\n".join(lines)))
    assert set(filter(constraint.accepts, TEXTS)) == derived["root"], lines


SELECT = 'root ::= "SELECT " cols ws "FROM t"\ncols ::= [a-z]+ (ws "," ws [a-z]+)*\nws ::= " "*\n'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SELECT, "SELECT a FROM t", "SELECT FROM t"),
        (
            SELECT.replace('"FROM t"', '"FROM " ("t" | "(" root ")")'),
            "SELECT a FROM (SELECT b , c FROM t)",
            "SELECT a FROM ()",
        ),
        (r'root ::= "\U0001F600\u00e9\x41\t\"@1"', '😀éA\t"@1', "😀"),
        (r"root ::= [^\]a-c-] [\-\\^] . # [comment", "d^\n", "-^\n"),
        ('root ::= "ab"{2,} "c"{0} "d"?+', "ababdd", "ababc"),
        ('root ::= Item item\nItem ::= "A"\nitem ::= "x"\nitem ::= | "a"', "Aa", "Ax"),
        ("root ::= " + "(" * 60 + '"a"' + ")" * 60, "a", ""),
        ('root ::= "a" loop* | "b" loop\nloop ::= "c" loop', "a", "bc"),
        ('start: "a" "b"\n%ignore " "', " a b", " b"),
    ],
)
def test_the_syntax(model, grammar, good, bad):
    constraint = model.compile(CFG(grammar))
    assert constraint.accepts(good) and not constraint.accepts(bad)
    assert constraint.accepts(model.complete("?", constraint, max_tokens=3, on_limit="close").value)


def test_loops_within_loops_do_not_slow_a_long_text(model):
    grammar = 'root ::= (text | "<" root ">")*\ntext ::= ws [^<>]+ ws\nws ::= " "*'
    assert model.compile(CFG(grammar)).accepts("a <few> plain words " + "and more " * 500)


def test_a_grammar_may_name_a_token(model):
    assert model("?", CFG('root ::= "a" <|im_start|> <[1]>')) == "a" + "<|im_start|>" * 2


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('top ::= "a"', "'root' is not defined"),
        ('root ::= "a"\nb ::= ("a"', r"line 2: a \) is missing"),
        ('root ::= "a")', "closes nothing"),
        ('root ::= "a', "cannot read"),
        (r'root ::= "\q"', r"unknown escape \\q"),
        ('root ::= * "a"', "nothing stands before"),
        ('root ::= "a"{3,2}', "wrong order"),
        ('root ::= "a" root', "can never end"),
        ('root ::= ("a"{1000}){1000}', "100,000 characters in the shortest"),
        ("root ::= []", "no character matches"),
        ('root ::= "a"{999999}', "100,000 repetitions"),
    ],
)
def test_a_bad_grammar_is_named(model, grammar, message):
    with pytest.raises(ConstraintError, match=message):
        model.compile(CFG(grammar))


@pytest.mark.parametrize(
    ("rule", "ends"),
    [
        ('r{} ::= "a" r{}?', 'root ::= r0\nr5000 ::= "b"'),
        ('r{}: "a" r{}?', 'start: r0\nr5000: "b"'),
    ],
)
def test_a_chain_of_rules_that_would_overflow_the_stack_is_refused(model, rule, ends):
    lines = [rule.format(n, n + 1) for n in range(5000)]
    with pytest.raises(ConstraintError, match="1,000 rules"):
        model.compile(CFG("\n".join([*lines, ends])))


def test_a_long_run_of_loops_is_no_chain(model):
    grammar = 'ws ::= " "*\nroot ::= "(" root | ' + 'ws "a" ' * 1000
    assert model.compile(CFG(grammar)).accepts("(" + " a" * 1000)

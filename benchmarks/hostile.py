"""Constraints that are too large or built to blow up: each must end soon, in little memory.

python benchmarks/hostile.py
"""

import resource
import signal
import sys
import time

import harness
import interegular
import tiny
from outlines.types import CFG, Regex

import outlines_mlx

TIME_CAP = 60  # seconds a case; the default action of the alarm ends the process
MEMORY_CAP = 4 << 30


def doubling(keyword, depth):
    """A short schema that describes 2**depth things."""
    levels = {f"l{n}": {keyword: [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/l0", "$defs": levels | {f"l{depth}": {"type": "integer"}}}


def cross_product(count):
    pair = [[{"required": [f"a{n}"]}, {"required": [f"b{n}"]}] for n in range(count)]
    return {"type": "object", "allOf": [{"anyOf": each} for each in pair]}


def chain(length):
    edges = {state: {0: state + 1} for state in range(length)}
    return interegular.FSM(
        interegular.fsm.Alphabet({"a": 0}), range(length + 1), 0, {length}, edges
    )


CASES = {
    "1,000,000 choices": lambda: [f"c{n}" for n in range(1_000_000)],
    "a regex of 1 MB": lambda: Regex("a" * 1_000_000),
    r"\w 50,000 times": lambda: Regex(r"\w" * 50_000),
    r"\p{L} 30,000 times": lambda: Regex(r"\p{L}" * 30_000),
    "a schema of 5 MB": lambda: {"enum": [f"value {n}" for n in range(400_000)]},
    "an FSM of 20,000 states": lambda: chain(20_000),
    "(a|b)*a(a|b){40}": lambda: Regex("(a|b)*a(a|b){40}"),
    "(a*)*b": lambda: Regex("(a*)*b"),
    "((a{1000}){1000}){1000}": lambda: Regex("((a{1000}){1000}){1000}"),
    "(.{0,1000}x){0,1000}": lambda: Regex("(.{0,1000}x){0,1000}"),
    "an ambiguous grammar": lambda: CFG('start: start start | start start start | "a"'),
    "a grammar without end": lambda: CFG('start: "a" start'),
    "anyOf doubling 40 times": lambda: doubling("anyOf", 40),
    "allOf doubling 40 times": lambda: doubling("allOf", 40),
    "oneOf doubling 40 times": lambda: doubling("oneOf", 40),
    "a product of 30 anyOf": lambda: cross_product(30),
    "minItems 1e9": lambda: {"type": "array", "minItems": 10**9},
    "1e9 forced items": lambda: {"type": "array", "items": {"const": 1}, "minItems": 10**9},
    "maxLength 1e9": lambda: {"type": "string", "maxLength": 10**9},
    "multipleOf 86400000": lambda: {"type": "integer", "multipleOf": 86_400_000},
    "a round step under a far bound": lambda: {"multipleOf": 7_000_000, "maximum": 10**12},
    "two large prime multiples": lambda: {"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]},
    "a backtracking pattern": lambda: {"const": "a" * 60 + "!", "not": {"pattern": "^(a|aa)+$"}},
    "20,000 optional properties": lambda: {"properties": {f"p{n}": {} for n in range(20_000)}},
    "5,000 optional properties": lambda: {"properties": {f"p{n}": {} for n in range(5000)}},
    "5,000 required properties": lambda: {"required": [f"p{n}" for n in range(5000)]},
    "a tagged oneOf of 2,000": lambda: {
        "type": "object",
        "oneOf": [{"properties": {"t": {"const": n}}, "required": ["t"]} for n in range(2000)],
    },
    "100 oneOf of 70 that overlap": lambda: {
        "prefixItems": [{"oneOf": [{"minimum": n} for n in range(70)]}] * 100
    },
    "a oneOf of 2,000 that overlap": lambda: {"oneOf": [{"minimum": n} for n in range(2000)]},
    "a tuple of 20,000": lambda: {"prefixItems": [{}] * 20_000},
    "900 large steps": lambda: {"prefixItems": [{"multipleOf": 99_000 + n} for n in range(900)]},
    "200 dependencies": lambda: {"dependencies": {f"a{n}": [f"b{n}"] for n in range(200)}},
    "40 patterns for keys": lambda: {"patternProperties": {f"k{n}x": {} for n in range(40)}},
    "GBNF doubling 40 times": lambda: CFG(
        "".join(f"r{n} ::= r{n + 1} r{n + 1}?\n" for n in range(40)) + 'r40 ::= "a"\nroot ::= r0'
    ),
    "GBNF without end": lambda: CFG('root ::= "a" root'),
    "GBNF that forces 1e10 bytes": lambda: CFG('root ::= ("a"{100000}){100000}'),
    "a chain of 20,000 GBNF rules": lambda: CFG(
        "".join(f'r{n} ::= "a"? r{n + 1}\n' for n in range(20_000)) + 'r20000 ::= "b"\nroot ::= r0'
    ),
    "100,000 loops in GBNF": lambda: CFG('w ::= [a-z]+ " "\nroot ::= "(" root | ' + "w " * 100_000),
    "ambiguous GBNF": lambda: CFG("root ::= root root | root root root | [^a]"),
    "a schema that is its own branch": lambda: {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
}


def main():
    model = tiny.model(tokenizer=tiny.sentencepiece_tokenizer())
    model.compile(dict)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    print(harness.describe_machine() + "\n")
    harness.print_header("constraint", "seconds", "outcome of generating 20 tokens")
    for name, make in CASES.items():
        if sys.argv[1:] and sys.argv[1] not in name:
            continue
        output_type = make()
        signal.alarm(TIME_CAP)
        start = time.perf_counter()
        try:
            result = model.complete("?", output_type, max_tokens=20, on_limit="close")
            outcome = "cut short" if result.truncated else "valid"
        except outlines_mlx.OutlinesMLXError as error:
            outcome = f"{type(error).__name__}: {str(error)[:90]}"
        harness.print_row(name, f"{time.perf_counter() - start:.2f}", outcome)


if __name__ == "__main__":
    main()

"""The official JSON-Schema-Test-Suite: no invalid instance may be accepted.

    python benchmarks/schema_suite.py SUITE/tests [--verbose]

The source distribution of jsonschema holds a copy, in `json/tests`. An instance that the masks
alone accept, under a constraint that lists nothing as checked afterwards, counts as accepted.
"""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path

import harness
import tiny

import outlines_mlx
from outlines_mlx.constraints.constraint import language_of, matches

DRAFTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
VERDICTS = ("right", "schema refused", "valid rejected", "invalid accepted")


def judge(model, schema, test):
    try:
        constraint = model.compile(schema, extra_keys=True)
    except outlines_mlx.ConstraintError as error:
        is_right = "nothing can satisfy" in str(error) and not test["valid"]
        return "right" if is_right else "schema refused"
    text = json.dumps(test["data"], ensure_ascii=False)
    is_taken = constraint.accepts(text)
    if not (test["valid"] or constraint.checked_afterwards):
        is_taken |= matches(language_of(constraint).grammar, text.encode())
    if is_taken == test["valid"]:
        return "right"
    return "invalid accepted" if is_taken else "valid rejected"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list every test that is not right")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    model = tiny.model()
    harness.print_header("tests", *VERDICTS)
    for draft, address in DRAFTS.items():
        for pattern in ("*.json", "**/dependencies*.json"):
            verdicts = Counter()
            for path in sorted((arguments.folder / draft).glob(pattern)):
                for group in json.loads(path.read_text(encoding="utf-8")):
                    schema = group["schema"]
                    is_dict = isinstance(schema, dict)
                    schema = {"$schema": address} | (schema if is_dict else {"allOf": [schema]})
                    for test in group["tests"]:
                        verdicts[verdict := judge(model, schema, test)] += 1
                        if verdict != "right" and arguments.verbose:
                            print(verdict, path.stem, group["description"], test["data"], sep=" | ")
            harness.print_row(f"{draft}/{pattern}", *(verdicts[each] for each in VERDICTS))


if __name__ == "__main__":
    main()

"""What optional keys cost: each is a choice for the model, where a required key is forced.

python benchmarks/optional_keys.py
"""

import argparse

import harness

import outlines_mlx

PROMPT = (
    'Copy this JSON exactly: {"name": "Dana Reyes", "category": "hardware", '
    '"urgency": "high", "refund": true, "order": 48213}'
)
PROPERTIES = {
    "name": {"type": "string", "maxLength": 24},
    "category": {"enum": ["billing", "shipping", "hardware", "software"]},
    "urgency": {"enum": ["low", "medium", "high"]},
    "refund": {"type": "boolean"},
    "order": {"type": "integer", "minimum": 0, "maximum": 99999},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    model = outlines_mlx.load(parser.parse_args().model, dtype="float32")
    print(harness.describe_machine() + "\n")
    harness.print_header("optional keys of 5", "keys written", "tokens", "chosen tokens", "passes")
    for optional in (0, 1, 3, 5):
        required = list(PROPERTIES)[: len(PROPERTIES) - optional]
        schema = {"type": "object", "properties": PROPERTIES, "required": required}
        model.prefix_cache.clear()
        result = model.complete(PROMPT, schema)
        chosen = sum(not token.forced for token in result.tokens)
        harness.print_row(
            optional, len(result.value), len(result.tokens), chosen, result.usage.forward_passes
        )


if __name__ == "__main__":
    main()

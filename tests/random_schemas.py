"""Random JSON Schemas and random JSON, over so few keys and values that the two often agree."""

KEYS = ["a", "b", "c"]
SCALARS = [None, True, False, -2, 0, 1, 3, 10, 0.5, -1.25, 2.75, "", "a", "ab", "b\n", "é1"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]*$", "1|^$", "^.?.$"]


def some(chance, items, least=1, most=3):
    return sorted(chance.sample(items, chance.randint(least, most)), key=items.index)


def document(chance, depth=2):
    kind = chance.choice(["scalar", "array", "object", "object"] if depth else ["scalar"])
    if kind == "array":
        return [document(chance, chance.randrange(depth)) for _ in range(chance.randint(0, 3))]
    if kind == "object":
        return {key: document(chance, chance.randrange(depth)) for key in some(chance, KEYS, 0)}
    return chance.choice(SCALARS)


def maskable(chance, depth=2):
    """A schema of keywords that need no check afterwards, and whose values are all short."""

    def inner():
        return maskable(chance, depth - 1)

    low = chance.choice([-20, -1.5, 0, 0.25, 3])
    leaves = [
        {"type": ["boolean", "null"]},
        {"type": "integer", "minimum": low, "exclusiveMaximum": 40, "not": {"const": 5}},
        {"type": "number", "exclusiveMinimum": low, "maximum": 7.5},
        {"type": "number", "minimum": low, "maximum": 90, "multipleOf": chance.choice([0.25, 7])},
        {"type": "string", "maxLength": 3, "nullable": True},
        {"type": "string", "maxLength": 4, "pattern": chance.choice(PATTERNS)},
        {"type": "string", "format": chance.choice(["date", "ipv4"])},
        {"enum": some(chance, SCALARS, 3, 5), "not": {"enum": some(chance, SCALARS, 1, 2)}},
        {"type": "array", "items": {"enum": some(chance, SCALARS)}, "uniqueItems": True},
    ]
    kind = chance.choice(["leaf", "array", "object", "object", "union"] if depth else ["leaf"])
    if kind == "array":
        sizes = {"minItems": chance.randint(0, 2), "maxItems": 2}
        return {"type": "array", "prefixItems": [inner()], "items": inner(), **sizes}
    if kind == "union":
        return {"anyOf": [inner(), {"not": {}}, inner()]}
    if kind == "object":
        rule = chance.choice(
            [
                {"required": some(chance, KEYS, 0)},
                {"dependencies": {"c": ["a"]}},
                {"minProperties": 1, "maxProperties": 2},
                {"propertyNames": {"enum": some(chance, KEYS)}},
                {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
                {"if": {"required": ["b"]}, "then": {"not": {"required": ["c"]}}},
            ]
        )
        return {"type": "object", "properties": {key: inner() for key in KEYS}, **rule}
    return chance.choice(leaves)


def anything(chance, depth=2):
    """A schema of any keywords of draft 2020-12. It need not be satisfiable."""
    if chance.random() < 0.1:
        return chance.random() < 0.7

    def inner():
        return anything(chance, depth - 1)

    def count():
        return chance.randint(0, 2)

    def bound():
        return chance.choice([-1.25, 0, 0.5, 1, 3])

    keywords = {
        "type": lambda: some(chance, TYPES),
        "enum": lambda: [document(chance, chance.randint(0, 1)) for _ in range(3)],
        "const": lambda: chance.choice(SCALARS),
        "multipleOf": lambda: chance.choice([0.25, 1, 2]),
        "pattern": lambda: chance.choice(["^a", "b", "1", "^.?a"]),
        "required": lambda: some(chance, KEYS, 1, 2),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {chance.choice(KEYS): some(chance, KEYS, 1, 2)},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
        **{m + of: count for m in ("min", "max") for of in ("Length", "Items", "Properties")},
    }
    nested = {
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains"], inner),
        **dict.fromkeys(["additionalProperties", "propertyNames", "unevaluatedProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        "properties": lambda: {key: inner() for key in some(chance, KEYS)},
        "patternProperties": lambda: {key: inner() for key in some(chance, ["^a", "[ab]", "c"])},
        "dependentSchemas": lambda: {chance.choice(KEYS): inner()},
    }
    schema = {key: keywords[key]() for key in some(chance, list(keywords), 0 if depth else 1, 2)}
    return schema | {key: nested[key]() for key in some(chance, list(nested), 1, 3) if depth}

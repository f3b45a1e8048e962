"""The opposite of a schema, with `not` pushed down to single keywords."""

from collections.abc import Iterator

from ...quotes import KEYWORD
from .dialects import DEPENDENCIES, Node, Schema, SchemaDocument

# In a schema made here, names the user's keyword that it stands for.
ORIGIN = "x-origin"
# Holds a keyword that has no opposite among the keywords, and that a value must fail.
FAILS = "x-fails"

_OPPOSITE_BOUND = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUND |= {opposite: bound for bound, opposite in _OPPOSITE_BOUND.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
# Keywords that are failed as a group, since one's meaning depends on the others.
_GROUPS = {
    "number": [["multipleOf"]],
    "string": [["pattern"], ["format"], [KEYWORD]],
    "array": [
        ["uniqueItems"],
        ["items", "prefixItems"],
        ["contains", "minContains", "maxContains"],
    ],
    "object": [["propertyNames"]],
}


def negate(schema: Schema, document: SchemaDocument, origin: str) -> Schema:
    if isinstance(schema, bool):
        return not schema
    return Node({"anyOf": list(_ways_to_fail(schema, document, origin)), ORIGIN: origin})


def _ways_to_fail(node: Node, document: SchemaDocument, origin: str) -> Iterator[Schema]:
    def opposite(schema: Schema) -> Node:
        """Left for later, since a schema may hold itself."""
        return Node({"not": schema, ORIGIN: origin})

    def fails(rule: Node, kind: str | None = None) -> Node:
        return Node({FAILS: rule, ORIGIN: origin}, **({"type": [kind]} if kind else {}))

    if any(key.startswith("unevaluated") for key in node):  # These depend on all the others.
        yield fails(node)
        return
    for key, value in node.items():
        if key in ("type", "enum", "const"):
            yield fails(Node({key: value}))
        elif key in _OPPOSITE_BOUND:
            yield Node({"type": ["number"], _OPPOSITE_BOUND[key]: value})
        elif kind := _COUNTED.get(key[3:]):
            side, count = ("max", value - 1) if key.startswith("min") else ("min", value + 1)
            yield count >= 0 and Node({"type": [kind], side + key[3:]: count})
        elif key == "required":
            yield from (Node(type=["object"], properties={name: False}) for name in value)
        elif key == "properties":
            for name, each in value.items():
                yield Node(type=["object"], required=[name], properties={name: opposite(each)})
        elif key in DEPENDENCIES:
            for name, each in value.items():
                yield Node(type=["object"], required=[name], allOf=[opposite(each)])
        elif key == "$ref":
            yield opposite(document.targets[value])
        elif key == "not":
            yield value
        elif key == "allOf":
            yield from map(opposite, value)
        elif key == "anyOf":
            yield Node(allOf=list(map(opposite, value)))
        elif key == "oneOf":
            yield fails(Node({key: value}))
        elif key == "if":
            yield Node(allOf=[value, opposite(node.get("then", True))])
            yield Node(allOf=[opposite(value), opposite(node.get("else", True))])
    for kind, groups in _GROUPS.items():
        for group in groups:
            if rule := Node({key: node[key] for key in group if key in node}):
                yield fails(rule, kind)
    if "patternProperties" in node or node.get("additionalProperties", True) is not True:
        rule = Node(
            {k: node[k] for k in ("patternProperties", "additionalProperties") if k in node}
        )
        rule["properties"] = dict.fromkeys(node.get("properties", ()), True)
        yield fails(rule, "object")

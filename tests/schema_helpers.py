"""Shorthands for tests of JSON Schemas."""

import json

from outlines_mlx.constraints.constraint import language_of, matches


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def accepts(constraint, document):
    return constraint.accepts(json.dumps(document, ensure_ascii=False))


def is_masked_in(constraint, document):
    """Whether the masks admit a document or, as a `bytes`, its text. They must need no check."""
    assert constraint.checked_afterwards == ()
    if not isinstance(document, bytes):
        document = json.dumps(document, ensure_ascii=False).encode()
    return matches(language_of(constraint).grammar, document)

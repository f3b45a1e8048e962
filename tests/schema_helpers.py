"""Shorthands for tests of JSON Schemas."""

import json


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def accepts(constraint, document):
    return constraint.accepts(json.dumps(document, ensure_ascii=False))

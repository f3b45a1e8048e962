"""Which draft of JSON Schema a schema is written in, and whether it is well-formed."""

import functools
import json
from typing import Any

import jsonschema
import referencing.jsonschema
from jsonschema_specifications import REGISTRY

from ...errors import ConstraintError
from ...results.json_spans import pointer_to

# For a schema that names no draft: the newest under which it is well-formed.
_DRAFTS = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)
KEYWORDS = frozenset(name for draft in _DRAFTS for name in draft.VALIDATORS)


def draft_of(schema: object) -> referencing.Specification[Any]:
    declared = None
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        declared = jsonschema.validators.validator_for(schema, default=None)
    if declared is jsonschema.Draft3Validator:
        raise ConstraintError("the schema's $schema is draft 3; use draft 4 or later")
    errors = []
    for draft in dict.fromkeys(filter(None, (declared, *_DRAFTS))):
        error = next(_meta_validator(draft).iter_errors(schema), None)
        if error is None:
            return referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA))
        errors.append(jsonschema.exceptions.best_match([error]))
    where = pointer_to(errors[0].absolute_path) or "the root"
    raise ConstraintError(f"bad schema at {where}: {errors[0].message[:300]}")


@functools.cache
def _meta_validator(draft: Any) -> Any:
    if draft is not jsonschema.Draft202012Validator:
        return draft(draft.META_SCHEMA)
    # This meta-schema refers to seven others for each subschema. As one, it is five times as fast.
    folder = draft.META_SCHEMA["$id"].removesuffix("schema")
    parts = [REGISTRY.contents(folder + each["$ref"]) for each in draft.META_SCHEMA["allOf"]]
    joined: dict[str, Any] = {"type": ["object", "boolean"]}
    for key in ("properties", "$defs"):
        joined[key] = {
            k: v for part in (*parts, draft.META_SCHEMA) for k, v in part.get(key, {}).items()
        }
    text = json.dumps(joined).replace('"$dynamicRef": "#meta"', '"$ref": "#"')
    return draft(json.loads(text.replace('"meta/validation#', '"#').replace('"meta/core#', '"#')))

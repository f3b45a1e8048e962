"""The Python types that are written as JSON, and their schemas."""

import sys
import types
import typing
from typing import Any

import pydantic
import typing_extensions
from outlines.types import dsl, utils
from pydantic.json_schema import GenerateJsonSchema

from ..errors import ConstraintError

ANY_OBJECT = {"type": "object"}
_DECIMAL = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_LOCAL_DATE_TIME = (
    r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])T([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,6})?$"
)


def schema_of(kind: Any) -> tuple[Any, pydantic.TypeAdapter[Any] | None] | None:
    """The schema of a type that is written as JSON, and the adapter that makes its values."""
    if isinstance(kind, dict):
        return kind, None
    if kind is dict or kind is typing.Dict:  # noqa: UP006
        return ANY_OBJECT, None
    if isinstance(kind, dsl.JsonSchema):
        return kind.schema, None
    if utils.is_genson_schema_builder(kind):
        return kind.to_schema(), None
    try:
        is_class = utils.is_pydantic_model(kind) or utils.is_dataclass(kind)
        if is_class or utils.is_typed_dict(kind) or typing.is_typeddict(kind) or _is_bounded(kind):
            adapter = pydantic.TypeAdapter(
                kind if sys.version_info >= (3, 12) else backported(kind)
            )
            return adapter.json_schema(schema_generator=_Satisfiable), adapter
        is_function = utils.is_callable(kind) and not typing.get_origin(kind)
        if is_function and not hasattr(kind, "__supertype__") and type(kind).__module__ != "typing":
            return utils.get_schema_from_signature(kind), None
    except (pydantic.PydanticUserError, ValueError) as error:
        raise ConstraintError(f"{kind!r:.80} has no JSON Schema: {error}") from error
    return None


def is_json(kind: Any, at_root: bool = True) -> bool:
    """Lists and unions of JSON types are JSON too. At the root, `None` may stand in their place."""
    members = typing.get_args(kind)
    if utils.is_union(kind) and at_root:
        members = tuple(each for each in members if each is not type(None))
    if utils.is_typing_list(kind) or utils.is_union(kind):
        return all(is_json(each, at_root=False) for each in members)
    return schema_of(kind) is not None


class _Satisfiable(GenerateJsonSchema):
    """Mends the schemas whose masks would lead to text that Pydantic itself refuses."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        number, text = super().decimal_schema(schema)["anyOf"]
        return {"anyOf": [number, text | {"pattern": _DECIMAL}]}

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        # The format date-time demands a time zone.
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": _LOCAL_DATE_TIME}
        return super().datetime_schema(schema)


def _is_bounded(kind: Any) -> bool:
    """Outlines drops the bounds in `Annotated[int, Field(le=5)]`. Their schema keeps them."""
    if typing.get_origin(kind) is typing.Annotated:
        return True
    return not utils.is_literal(kind) and any(map(_is_bounded, typing.get_args(kind)))


def backported(kind: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """`kind` with the `TypedDict` of typing_extensions in place of that of `typing`.

    Outlines knows no other, nor does Pydantic before Python 3.12. One that holds itself is left as
    it is, and Pydantic's error then says what to import.
    """
    if typing.is_typeddict(kind) and kind not in enclosing:
        fields = {}
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            hint = backported(hint, (*enclosing, kind))
            fields[name] = hint if name in kind.__required_keys__ else typing.NotRequired[hint]
        return typing_extensions.TypedDict(kind.__name__, fields)  # type: ignore[operator]
    members = typing.get_args(kind)
    converted = tuple(backported(each, enclosing) for each in members)
    if converted == members:
        return kind
    origin: Any = typing.get_origin(kind)
    origin = typing.Union if origin is types.UnionType else origin
    return origin[converted if len(converted) > 1 else converted[0]]

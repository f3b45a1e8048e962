"""The Python types that are written as JSON, and their schemas."""

import collections.abc
import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic
import typing_extensions
from outlines.types import dsl, utils
from pydantic.json_schema import GenerateJsonSchema

from ...errors import ConstraintError

ANY_OBJECT = {"type": "object"}
_INTEGER = r"^(0|-?[1-9]\d*)$"
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
DECIMAL = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
LOCAL_DATE_TIME = (
    r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])T([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,6})?$"
)


class JsonType(NamedTuple):
    schema: Any  # Data, or its JSON text.
    # Checks the finished text, and makes its value unless the type only describes arguments.
    adapter: pydantic.TypeAdapter[Any] | None = None
    makes_value: bool = True


def json_type(kind: Any) -> JsonType | None:
    """None if `kind` is not written as JSON."""
    if isinstance(kind, dict):
        return JsonType(kind)
    if kind is dict or kind is typing.Dict:  # noqa: UP006
        return JsonType(ANY_OBJECT)
    if isinstance(kind, dsl.JsonSchema):
        return JsonType(kind.schema)
    if utils.is_genson_schema_builder(kind):
        return JsonType(kind.to_schema())
    is_class = utils.is_pydantic_model(kind) or utils.is_dataclass(kind) or _needs_schema(kind)
    is_class = is_class or utils.is_typed_dict(kind) or typing.is_typeddict(kind)
    is_function = utils.is_callable(kind) and not typing.get_origin(kind)
    is_function = is_function and type(kind).__module__ != "typing"
    if not (is_class or is_function):
        return None
    try:
        adapter = pydantic.TypeAdapter(backported(kind) if is_class else _arguments_of(kind))
        return JsonType(adapter.json_schema(schema_generator=_Satisfiable), adapter, is_class)
    except (pydantic.PydanticUserError, NameError, ValueError) as error:
        raise ConstraintError(f"{kind!r:.80} has no JSON Schema: {error}") from error


def _arguments_of(function: Callable[..., object]) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {}
    for name, each in inspect.signature(function, eval_str=True).parameters.items():
        if each.annotation is each.empty:
            raise ValueError(f"the argument {name} has no type annotation")
        default = ... if each.default is each.empty else each.default
        fields[name] = backported(each.annotation), default
    return pydantic.create_model("Arguments", **fields)


def is_json(kind: object, at_root: bool = True) -> bool:
    """Lists and unions of JSON types are JSON too. At the root, `None` may stand in their place."""
    members = typing.get_args(kind)
    if utils.is_union(kind) and at_root:
        members = tuple(each for each in members if each is not type(None))
    if utils.is_typing_list(kind) or utils.is_union(kind):
        return all(is_json(each, at_root=False) for each in members)
    return json_type(kind) is not None or (not at_root and _lists_json_values(kind))


def _lists_json_values(kind: Any) -> bool:
    """A `Literal` or an Enum whose values Outlines writes, inside a list, as JSON does."""
    if utils.is_literal(kind):
        values = list(typing.get_args(kind))
    else:
        values = [member.value for member in kind] if isinstance(kind, enum.EnumMeta) else []  # type: ignore[var-annotated]
    return bool(values) and all(
        type(each) is int or (type(each) is str and not _ESCAPED.search(each)) for each in values
    )


class _Satisfiable(GenerateJsonSchema):
    """Mends the schemas whose masks would lead to text that Pydantic itself refuses."""

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        makers = schema.get("metadata", {}).get("pydantic_js_functions", ())
        is_term = any(isinstance(getattr(each, "__self__", None), dsl.Term) for each in makers)
        if is_term and "pattern" in generated:
            # Outlines' terms must match in full, but a schema's pattern may match any part.
            return generated | {"pattern": f"^(?:{generated['pattern']})$"}
        alias = schema.get("validation_alias")
        if isinstance(alias, list) and not any(_is_key(path) for path in [alias, *alias]):
            raise ValueError(f"no single key leads to a field with the alias path {alias}")
        return generated

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().dict_schema(schema)
        if "patternProperties" in generated:
            generated["additionalProperties"] = False
        # Pydantic reads integers from the text of keys, which its schema does not say.
        if schema.get("keys_schema", {}).get("type") == "int":
            generated["propertyNames"] = {"pattern": _INTEGER}
        return generated

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        # A tag with a default is optional to its own class, but the union cannot do without it.
        generated = super().tagged_union_schema(schema)
        if tag := generated.get("discriminator", {}).get("propertyName"):
            for branch in generated["oneOf"]:
                branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
        return generated

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        number, text = super().decimal_schema(schema)["anyOf"]
        return {"anyOf": [number, text | {"pattern": DECIMAL}]}

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        # The format date-time demands a time zone.
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": LOCAL_DATE_TIME}
        return super().datetime_schema(schema)


def _is_key(path: object) -> bool:
    return isinstance(path, list) and len(path) == 1 and isinstance(path[0], str)


def _needs_schema(kind: object) -> bool:
    """Outlines has no sets, and drops the bounds in `Annotated[int, Field(le=5)]`."""
    origin = typing.get_origin(kind) or kind
    if any(origin is each for each in (typing.Annotated, set, frozenset, collections.abc.Set)):
        return True
    return not utils.is_literal(kind) and any(map(_needs_schema, typing.get_args(kind)))


def backported(kind: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """`kind` with the `TypedDict` of typing_extensions in place of that of `typing`.

    Before Python 3.12, Outlines and Pydantic know no other. One that holds itself is left as it is,
    and Pydantic's error then says what to import.
    """
    if sys.version_info >= (3, 12):
        return kind
    if typing.is_typeddict(kind) and kind not in enclosing:
        fields = {}
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            hint = backported(hint, (*enclosing, kind))
            fields[name] = hint if name in kind.__required_keys__ else typing.NotRequired[hint]
        define: Any = typing_extensions.TypedDict  # Type checkers want its fields spelled out.
        return define(kind.__name__, fields)
    members = typing.get_args(kind)
    converted = tuple(backported(each, enclosing) for each in members)
    if converted == members:
        return kind
    origin: Any = typing.get_origin(kind)
    origin = typing.Union if origin is types.UnionType else origin
    return origin[converted if len(converted) > 1 else converted[0]]

"""`Quote`, the type of a string that must stand in the source."""

from collections.abc import Callable
from typing import Annotated, Any

KEYWORD = "x-quote"


class _Quoted:
    """Tells Pydantic what to write in a JSON Schema. Other values are checked as any `str` is."""

    def __get_pydantic_json_schema__(
        self, core_schema: object, handler: Callable[[object], dict[str, Any]]
    ) -> dict[str, Any]:
        written = handler(core_schema)
        return {**written, KEYWORD: written.get(KEYWORD, True)}

    def __repr__(self) -> str:
        return "quoted"


Quote = Annotated[str, _Quoted()]

"""Rendering the HTML templates. Pages have no scripts, and escape all that they show."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def render(template: str, standalone: bool, **context: object) -> str:
    """A whole page if `standalone`, or else a fragment for a notebook."""
    text = _environment().get_template(template).render(standalone=standalone, **context)
    return text.encode(errors="replace").decode()  # JSON can spell a lone surrogate.


def clip(text: str, width: int = 80) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2  # Slow to import, and most programs draw nothing.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number="{:,}".format, percent=lambda share, digits=1: f"{share:.{digits}%}"
    )
    return environment

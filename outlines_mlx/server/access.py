"""Who may use the server. A guard refuses a request by raising."""

import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import urlsplit

from fastapi import Request

from .errors import ApiError

Guard = Callable[[Request], Awaitable[None]]


def guards(api_key: str | None, is_loopback: bool) -> list[Guard]:
    """Without a key, a server on loopback is for this machine and any other is for all."""
    if api_key is not None:
        return [_key_guard(api_key)]
    return [_refuse_rebound_pages] if is_loopback else []


def checked_origins(origins: Sequence[str]) -> list[str]:
    """As browsers send them. "null" is no origin, since any page can pass for it."""
    if isinstance(origins, str):
        raise ValueError("allowed_origins must be a list")
    for origin in origins:
        if not re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[^/*?#@\s]+/?", origin):
            raise ValueError(f"an origin is like http://localhost:3000, or *, not {origin!r}")
    usual_port = re.compile(r"^(http://.*):80$|^(https://.*):443$")
    return [usual_port.sub(r"\1\2", each.lower().removesuffix("/")) for each in origins]


def _key_guard(api_key: str) -> Guard:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        # Starlette has read the header's bytes as Latin-1.
        if not any(secrets.compare_digest(it.encode("latin-1"), api_key.encode()) for it in keys):
            raise ApiError(
                "the API key is missing or wrong; send it as Authorization: Bearer KEY",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    return check_key


async def _refuse_rebound_pages(request: Request) -> None:
    """A page that points its own name at loopback can ask here as if of its own site.

    Proxies and containers send foreign names as `Host` too. What marks the page is the `Origin`
    that a browser adds to every POST: its name over plain HTTP, or "null" if it hides that.
    A GET has no such mark, so under a foreign name any GET may be a page's.
    """
    host, origin = request.headers.get("host", ""), request.headers.get("origin", "")
    is_page = origin == "null" or (origin.startswith("http://") and _can_be_rebound(origin))
    if (is_page or request.method != "POST") and _can_be_rebound(f"//{host}"):
        raise ApiError(
            f"a request under the name {host!r} may come from a web page; "
            "use localhost, have the proxy rewrite Host, or start the server with an API key",
            status=403,
            code="host_not_allowed",
        )


def _can_be_rebound(url: str) -> bool:
    """Whether a stranger's DNS may decide where `url` leads.

    Nobody can register a name under .localhost or .internal, as in host.docker.internal.
    """
    try:
        name = urlsplit(url).hostname or ""
        if name.removesuffix(".").rpartition(".")[2] not in ("localhost", "internal"):
            ipaddress.ip_address(name)
    except ValueError:
        return True
    return False

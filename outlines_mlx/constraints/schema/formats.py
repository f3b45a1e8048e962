"""The values of `format` that are enforced, as patterns."""

_HEX = "[0-9a-fA-F]"

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_FOURTH}|{_FOURTH}00)"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(\.[0-9]{1,17})?"  # Its digits end, as those of a number do.
# A leap second is the last of a day in UTC.
_TIME = f"({_CLOCK}:[0-5][0-9]{_FRACTION}([zZ]|[+-]{_CLOCK})|23:59:60{_FRACTION}([zZ]|[+-]00:00))"
_HOURS = "T(NH(NM(NS)?)?|NM(NS)?|NS)"
_DURATION = f"P((NY(NM(ND)?)?|NM(ND)?|ND)({_HOURS})?|{_HOURS}|NW)".replace("N", "[0-9]+")

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    """Up to `most` groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


# `::` stands for at least one of the eight groups, and an IPv4 address for the last two.
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        *(f"{_groups(before)}::({_GROUP}:){{0,{5 - before}}}{_IPV4}" for before in range(6)),
    ]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_text(also: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


_HOST = rf"(\[({_IPV6}|v{_HEX}+\.{_uri_text(':')}+)\]|{_uri_text('')}*)"
_PATH = f"{_uri_text(':@/')}*"
_URI = (
    f"[a-zA-Z][a-zA-Z0-9+.-]*:"
    f"(//({_uri_text(':')}*@)?{_HOST}(:[0-9]*)?(/{_PATH})?|/?({_uri_text(':@')}{_PATH})?)"
    rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?"
)
_UUID = "H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}".replace("H", _HEX)

_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-template": r"([^{}<> ]|\{[^{}<> ]+\})*",
    "uuid": "H{8}(-H{4}){3}-H{12}".replace("H", _HEX),
    **{f"uuid{version}": _UUID.replace("V", version) for version in "1345678"},  # Pydantic's
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _WHOLE.items()}

"""A schema's strings as Lark terminals, for syntaxes that write them with no quotes or escapes."""

import re
from collections.abc import Callable

from octavo._text import lark
from octavo._text.schema_branches import Branch

_ANYTHING = "(?s:.*)"
_REGEX_PARTS = re.compile(r"\[\^?]?(?:\\.|[^]\\])*]|\\.|.", re.DOTALL)
_ANCHORS = frozenset({"^", "$", r"\A", r"\z"})

# A format's regex need not allow every valid text, but it allows no other.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9A-Fa-f]{1,4}"
_IN_URI = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_NAME = "[A-Za-z0-9_%+-]+"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_NAME}(\.{_NAME})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//({_HOST}(:\d+)?)?([/?]{_IN_URI}*)?|[A-Za-z0-9+]{_IN_URI}*)"
    f"(#{_IN_URI}*)?",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


def strings_of(branch: Branch, leave_out: Callable[[str], object]) -> str | None:
    """A terminal's expression, or None if it allows no string. `leave_out` is given keywords."""
    listed = branch.values("string")
    least = max(branch.all("minLength"), default=0)
    most = min(branch.all("maxLength"), default=None)
    if (listed is not None and not listed) or (most is not None and most < least):
        return None
    terms = [f"({' | '.join(map(lark.literal, listed))})"] if listed else []
    if least or most is not None:
        terms.append(f"/(?s:.){{{least:.0f},{'' if most is None else int(most)}}}/")
    terms += [lark.regex(_FORMATS[name]) for name in branch.all("format") if name in _FORMATS]
    for pattern in branch.all("pattern"):
        if (whole := _as_whole_match(pattern)) is None:
            leave_out("pattern")
        else:
            terms.append(lark.regex(whole))
    return " & ".join(terms) or lark.ANY_TEXT


def _as_whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere. None if it has an anchor that is not at an end."""
    options: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PARTS.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(part)
    for parts in options:
        starts, ends = parts[:1] in (["^"], [r"\A"]), parts[-1:] in (["$"], [r"\z"])
        inner = parts[starts : len(parts) - ends]
        if _ANCHORS.intersection(inner):
            return None
        parts[:] = [_ANYTHING * (not starts), *inner, _ANYTHING * (not ends)]
    return "|".join(map("".join, options))

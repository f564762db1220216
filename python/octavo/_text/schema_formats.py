"""The values of a schema's `format` that can be enforced."""

from octavo._text.schema_facts import Schema

KNOWN_FORMATS = frozenset(
    {
        *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri"),
        *("uuid", "unknown"),
    }
)
"""To llguidance."""
_FORMATS_OF_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_SPELT_OUT_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    "base64": {"pattern": _BASE64},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# llguidance allows the year 0, 29 February in any year, and a leap second in any minute.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))"
_DATE = rf"^({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_STRICTER_FORMATS = {"date": _DATE, "time": f"^{_TIME}", "date-time": f"{_DATE}.{_TIME}"}


def spell_out_format(node: Schema) -> Schema:
    """Takes out a format that llguidance lacks, if other keywords can say it. Returns those."""
    name, kinds = node.get("format"), node.get("type", "string")
    if not isinstance(name, str):
        return {}
    if name in KNOWN_FORMATS:
        is_loose = name in _STRICTER_FORMATS and "pattern" not in node
        return {"pattern": _STRICTER_FORMATS[name]} if is_loose else {}
    is_string = "string" in (kinds if isinstance(kinds, list) else [kinds])
    if not is_string or name in _FORMATS_OF_ANY_TEXT or name in _SPELT_OUT_FORMATS:
        del node["format"]
    return _SPELT_OUT_FORMATS.get(name, {}) if is_string else {}

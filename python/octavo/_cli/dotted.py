"""Flags that set one key of a JSON object, such as `--hf-overrides.rope_scaling.factor 4`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def with_key(whole: object, keys: Sequence[str], text: str) -> dict[str, Any]:
    """A copy of the object. `text` is JSON or a string; a key that ends in + extends a list."""
    members = dict(whole) if isinstance(whole, Mapping) else {}
    key, *deeper = keys
    if deeper:
        members[key] = with_key(members.get(key), deeper, text)
    elif key.endswith("+"):
        old = members.get(key[:-1])
        members[key[:-1]] = [*(old if isinstance(old, list) else ()), *map(_value, text.split(","))]
    else:
        members[key] = _value(text)
    return members


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text

"""From JSON to a body, and what becomes of the fields that its route lacks."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import Body, Section
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json
from octavo._server.protocol.unsupported import SWITCHED_OFF, WITHOUT_EFFECT

_B = TypeVar("_B", bound=Body)

_MAX_NESTING = 32
_MAX_UNKNOWN = 64


class BodyReader:
    """Any thread may call it."""

    def __init__(self, options: ServerOptions, kinds: Iterable[type[Body]]) -> None:
        """A field of one of `kinds` is known, and so is refused in a body that lacks it."""
        self._options = options
        self._known = {name for kind in kinds for name in kind.__struct_fields__}

    def read(self, data: bytes, kind: type[_B]) -> tuple[_B, list[str]]:
        """Also the names of the unknown fields that were ignored. `null` stands for unset."""
        fields = {name: value for name, value in _json_object(data).items() if value is not None}
        if fields.get("best_of", ...) == fields.get("n"):  # The best n of n are all.
            del fields["best_of"]
        unknown = self._unknown(fields, kind, "")
        try:
            body = msgspec.convert(fields, kind, strict=False)  # Like vLLM, it takes 40.0 for 40.
        except msgspec.ValidationError as error:
            culprit = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
            reason = "missing_field" if str(error).startswith("Object missing") else None
            raise ApiError(
                400, str(error), culprit[1] if culprit else None, reason=reason
            ) from None
        for name in fields.keys() & kind.__struct_fields__:
            if isinstance(section := getattr(body, name), Section):
                unknown += self._unknown(fields[name], type(section), f"{name}.")
        self.check_model(body.model)
        return body, unknown

    def check_model(self, name: str | None) -> None:
        if name and name not in self._options.model_names:
            served = ", ".join(self._options.model_names)
            message = f"the model {name[:200]!r} is not served; use {served}"
            raise ApiError(404, message, "model", reason="unknown_model")

    def _unknown(self, fields: Json, kind: type[Section], prefix: str) -> list[str]:
        """The names of those to pass over. It raises for any other that `kind` lacks."""
        unknown: list[str] = []
        for name, value in fields.items():
            if value is None or name in kind.__struct_fields__:
                continue
            path = prefix + name[:100]
            if path in WITHOUT_EFFECT or value in SWITCHED_OFF.get(path, ()):
                continue
            if path in SWITCHED_OFF or path in self._known:
                message = f"{path} is not supported on this route; leave it out"
                raise ApiError(400, message, path, reason="unsupported_field")
            if meant := next(_lookalikes(name[:100], kind.__struct_fields__), None):
                raise _not_a_field(f"{path} is not a field; did you mean {prefix}{meant}?", path)
            if self._options.strict_fields:
                raise _not_a_field(f"{path} is not a field (--strict-fields); leave it out", path)
            if len(unknown) == _MAX_UNKNOWN:
                raise _not_a_field(f"the body has more than {_MAX_UNKNOWN} unknown fields", path)
            unknown.append(path)
        return unknown


def _not_a_field(message: str, path: str) -> ApiError:
    return ApiError(400, message, path, reason="unknown_field")


def _bad_json(message: str) -> ApiError:
    return ApiError(400, message, reason="invalid_json")


def _lookalikes(name: str, fields: Iterable[str]) -> Iterator[str]:
    """Those that differ only by case, separators, and one wrong or two missing or extra letters."""
    letters = re.sub(r"[\s_-]", "", name.lower())
    for field in fields:
        wanted = field.replace("_", "")
        if letters == wanted:
            yield field
        elif min(len(letters), len(wanted)) > 3 and abs(len(letters) - len(wanted)) <= 2:
            blocks = difflib.SequenceMatcher(None, letters, wanted).get_matching_blocks()
            if len(letters) + len(wanted) - 2 * sum(block.size for block in blocks) <= 2:
                yield field


def _json_object(data: bytes) -> Json:
    too_deep = f"the body is nested more than {_MAX_NESTING} levels deep"
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        raise _bad_json(too_deep) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _bad_json(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise _bad_json("the body must be a JSON object")

    level: list[Any] = [fields]
    for _ in range(_MAX_NESTING):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in groups for child in group if isinstance(child, (dict, list))]
        if not level:
            return fields
    raise _bad_json(too_deep)

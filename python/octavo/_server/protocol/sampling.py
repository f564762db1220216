"""The `SamplingParams` that a body asks for."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from octavo._sampling import SamplingParams
from octavo._server.protocol import bodies
from octavo._server.protocol.errors import ApiError
from octavo._structured import StructuredOutputsParams
from octavo._text.schemas import fit_schema


def read_params(
    body: bodies.Generation, own: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[SamplingParams, list[str]]:
    """Also what its schema cannot enforce. `own` has the fields that each route reads its way."""
    if body.stream and body.prompt_logprobs is not None:
        raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
    names = [name for name in bodies.Sampling.__struct_fields__ if name != "model"]
    values = {**{name: getattr(body, name) for name in names}, **own}
    values["structured_outputs"], unenforced = _structure(body)
    given = {name: value for name, value in values.items() if value is not None}
    return SamplingParams(**{**defaults, **given}), unenforced


def _structure(body: bodies.Generation) -> tuple[StructuredOutputsParams | None, list[str]]:
    given = {k: v for k, v in (body.structured_outputs or {}).items() if v is not None}
    if unknown := given.keys() - {each.name for each in fields(StructuredOutputsParams)}:
        message = f"structured_outputs.{min(unknown)[:100]} is not supported; leave it out"
        raise ApiError(400, message, "structured_outputs")
    form = body.response_format
    if form is None or form.type == "text":
        return StructuredOutputsParams(**given) if given else None, []
    if given:
        raise ApiError(400, "give either response_format or structured_outputs", "response_format")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True), []
    if form.json_schema is None:
        raise ApiError(400, "response_format lacks its json_schema", "response_format")
    schema = {"type": "object"} if form.json_schema.schema is None else form.json_schema.schema
    fitted = fit_schema(schema, strict=bool(form.json_schema.strict))
    unenforced = [f"{keyword} of response_format" for keyword in fitted.unenforced]
    return StructuredOutputsParams(json=fitted.schema), unenforced

"""The fields that every generating route takes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from octavo._server.protocol.errors import ApiError, refusing_as
from octavo._server.protocol.generation import (
    MAX_MESSAGES,
    Conversation,
    Delivery,
    Generation,
    Json,
    Truncation,
)
from octavo._structured import StructuredOutputsParams
from octavo._text.schemas import fit_schema

REQUEST_ID_PATTERN = r"\A[!-~]{1,128}\Z"

Phrase = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[Phrase], Meta(max_length=64)]
Count = Annotated[int, Meta(ge=1)]
Budget = Annotated[int, Meta(ge=-1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Messages = Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]


class Section(Struct, kw_only=True):
    """An object whose fields' names are checked: a body, or a part of one."""


class Body(Section, kw_only=True):
    model: str | None = None


class Format(Struct, kw_only=True):
    """The form that an answer must have."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    strict: bool | None = None


class _Sampling(Body, kw_only=True):
    """Fields that go to `SamplingParams` as they are. None leaves the model's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Phrase | Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[Phrase], Meta(max_length=1024)] | None = None
    skip_special_tokens: bool | None = None


_SAMPLING_FIELDS = [name for name in _Sampling.__struct_fields__ if name != "model"]


class GeneratingBody(_Sampling, kw_only=True):
    structured_outputs: Json | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    cache_salt: Phrase = ""
    priority: int | None = None
    request_id: Annotated[str, Meta(pattern=REQUEST_ID_PATTERN)] | None = None

    def generation(
        self,
        input: Conversation | Sequence[str | list[int]],
        sampling: Mapping[str, Any],
        form: tuple[str, Format | None],
    ) -> Generation:
        """With the dialect's own `sampling`, and its `form` beside the name of that field."""
        structure, unenforced = self._structure(*form)
        shared = [(name, getattr(self, name)) for name in _SAMPLING_FIELDS]
        values = [*shared, *sampling.items(), ("structured_outputs", structure)]
        kept = self.truncate_prompt_tokens
        return Generation(
            input=input,
            truncation=None if kept is None else Truncation(kept, self.truncation_side),
            cache_salt=self.cache_salt,
            priority=self.priority or 0,
            sampling={name: value for name, value in values if value is not None},
            unenforced=unenforced,
            delivery=Delivery(request_id=self.request_id, stream=self.stream),
        )

    def _structure(
        self, name: str, form: Format | None
    ) -> tuple[StructuredOutputsParams | None, list[str]]:
        """Also what its schema cannot enforce."""
        given = {k: v for k, v in (self.structured_outputs or {}).items() if v is not None}
        if unknown := given.keys() - {each.name for each in fields(StructuredOutputsParams)}:
            message = f"structured_outputs.{min(unknown)[:100]} is not supported; leave it out"
            raise ApiError(400, message, "structured_outputs", reason="unsupported_field")
        if form is None or form.type == "text":
            return StructuredOutputsParams(**given) if given else None, []
        if given:
            raise ApiError(400, f"give either {name} or structured_outputs", name)
        if form.type == "json_object":
            return StructuredOutputsParams(json_object=True), []
        schema = {"type": "object"} if form.schema is None else form.schema
        with refusing_as("invalid_schema"):
            fitted = fit_schema(schema, strict=bool(form.strict))
        unenforced = [f"{keyword} of {name}" for keyword in fitted.unenforced]
        return StructuredOutputsParams(json=fitted.schema), unenforced

"""The fields of each request, and reading them from JSON."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from octavo._core import engine as native
from octavo._server.protocol.errors import ApiError

MAX_NESTING = 32
REQUEST_ID_PATTERN = r"\A[!-~]{1,128}\Z"

_Alternatives = Annotated[int, Meta(ge=0, le=native.MAX_LOGPROBS)]
_Stop = Annotated[str, Meta(max_length=1024)]
_Messages = Annotated[list[dict[str, Any]], Meta(max_length=16384)]

# Fields that never change an answer.
_WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "prediction"),
    }
)
# Unsupported features, and the values with which clients leave them off.
_SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "echo": (False,),
    "bad_words": ([],),
    "length_penalty": (1,),
    "priority": (0,),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "include_reasoning": (True,),
    "verbosity": ("medium",),
    "documents": ([],),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
    # vllm-router adds these to every request.
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampling(Body, kw_only=True):
    """Fields that go to `SamplingParams` as they are. None leaves the model's default."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None


class Generation(Sampling, kw_only=True):
    max_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    request_id: Annotated[str, Meta(pattern=REQUEST_ID_PATTERN)] | None = None


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: _Alternatives | None = None
    add_special_tokens: bool = True


class ChatBody(Generation, kw_only=True):
    messages: _Messages
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: _Messages | None = None
    tools: list[dict[str, Any]] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


_B = TypeVar("_B", bound=Body)


def read_body(data: bytes, kind: type[_B]) -> _B:
    """`null` stands for an unset field. A field that `kind` lacks must be one without effect."""
    fields = {name: value for name, value in _json_object(data).items() if value is not None}
    if "best_of" in fields and fields["best_of"] == fields.get("n"):  # The best n of n are all.
        del fields["best_of"]
    for name, value in fields.items():
        is_harmless = name in _WITHOUT_EFFECT or value in _SWITCHED_OFF.get(name, ())
        if name not in kind.__struct_fields__ and not is_harmless:
            raise ApiError(400, f"{name[:100]} is not supported; leave it out", name[:100])
    try:
        return msgspec.convert(fields, kind, strict=False)  # Like vLLM, it takes 40.0 for 40.
    except msgspec.ValidationError as error:
        culprit = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise ApiError(400, str(error), culprit[1] if culprit else None) from None


def _json_object(data: bytes) -> dict[str, Any]:
    too_deep = f"the body is nested more than {MAX_NESTING} levels deep"
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        raise ApiError(400, too_deep) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")

    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in groups for child in group if isinstance(child, (dict, list))]
        if not level:
            return fields
    raise ApiError(400, too_deep)

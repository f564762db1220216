"""OpenAI's /v1/responses."""

from dataclasses import replace
from functools import partial

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode

from octavo._model import Model
from octavo._reply.syntaxes import Syntaxes
from octavo._server.dialects.dialect import Dialect, Parsed
from octavo._server.dialects.responses.answer import ResponseAnswer, Setting
from octavo._server.dialects.responses.body import ResponsesBody
from octavo._server.dialects.responses.items import ItemReader
from octavo._server.dialects.responses.store import Store
from octavo._server.dialects.responses.tools import Tools
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Conversation

_COPIES_OF_ECHO = 4  # The kept one, and one in each event that holds the response.


class _Link(msgspec.Struct):
    previous_response_id: str | None = None


class Responses(Dialect[ResponsesBody]):
    PATH = "/v1/responses"
    BODY = ResponsesBody

    def __init__(
        self, model: Model, options: ServerOptions, syntaxes: Syntaxes, store: Store
    ) -> None:
        super().__init__(model, options, syntaxes)
        self._store = store

    async def recall(self, data: bytes) -> bytes:
        try:
            id_ = decode(data, type=_Link).previous_response_id
        except (ValueError, msgspec.DecodeError, RecursionError):
            return b""  # Reading the whole body will say what is wrong with it.
        if id_ is None:
            return b""
        if (items := await self._store.find(id_)) is None:
            raise ApiError(
                400,
                f"the response {id_[:100]!r} was not stored, or has made room for later ones "
                "(--max-stored-bytes); send the whole conversation as input",
                "previous_response_id",
                "previous_response_not_found",
            )
        return items

    def parse(self, body: ResponsesBody, recalled: bytes) -> Parsed:
        if "message.output_text.logprobs" in body.include:
            message = "message.output_text.logprobs is not supported; use /v1/chat/completions"
            raise ApiError(400, message, "include")
        given = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        earlier = decode(recalled) if recalled else []
        tools = Tools()
        tools.offer(body.tools, "tools")
        reader = ItemReader(tools)
        if body.instructions:
            reader.transcript.add_text("system", body.instructions)
        for index, item in enumerate([*earlier, *given], -len(earlier)):
            reader.read(item, f"input[{index}]" if index >= 0 else "the previous response")

        messages = reader.transcript.messages()
        is_unfinished = bool(given) and given[-1].get("status") in ("in_progress", "incomplete")
        is_continued = is_unfinished and given[-1].get("role") == "assistant"
        conversation = Conversation(
            messages=messages,
            tools=tools.listed,
            loaded_tools=tools.loaded,
            tool_choice=tools.choice(body.tool_choice, body.parallel_tool_calls),
            variables=body.chat_template_kwargs,
            reasoning_effort=body.reasoning.effort,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
        )
        own = {"max_tokens": body.max_output_tokens}
        generation = body.generation(conversation, own, ("text.format", body.text.answer_format()))

        setting = Setting(
            echo={name: Raw(encode(value)) for name, value in body.echo().items()},
            model_name=self._options.model_names[0],
            callees=tools.callees,
            include_reasoning=body.include_reasoning,
            store=self._store if body.store else None,
            items=encode([*earlier, *given]) if body.store else b"",
        )
        kept = 2 * len(setting.items) + _COPIES_OF_ECHO * sum(map(len, setting.echo.values()))
        generation = replace(
            generation,
            unenforced=[*generation.unenforced, *tools.unenforced],
            syntaxes=self._syntaxes,
            thinking_budget=body.thinking_token_budget,
            delivery=replace(generation.delivery, kept_bytes=kept),
        )
        return Parsed(generation, partial(ResponseAnswer, setting))

"""Anthropic's /v1/messages."""

from dataclasses import replace
from functools import partial

from octavo._server.dialects.dialect import Dialect, Parsed
from octavo._server.dialects.messages import answer
from octavo._server.dialects.messages.body import MessagesBody
from octavo._server.protocol.errors import ApiError


class Messages(Dialect[MessagesBody]):
    PATH = "/v1/messages"
    BODY = MessagesBody

    def parse(self, body: MessagesBody, recalled: bytes) -> Parsed:
        if body.max_tokens is None:
            raise ApiError(400, "max_tokens is missing", "max_tokens", reason="missing_field")
        own = {"max_tokens": body.max_tokens, "stop": body.stop_sequences or body.stop}
        form = ("output_config.format", body.output_config.format or body.output_format)
        generation = replace(
            body.generation(body.conversation(), own, form),
            syntaxes=self._syntaxes,
            thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        )
        return Parsed(generation, partial(answer.MessageAnswer, self._options.model_names[0]))

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return answer.error_body(error)

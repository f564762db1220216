"""A reply as Anthropic's message, or its stream of events."""

import secrets

from msgspec import Raw
from msgspec.json import encode

from octavo._server.dialects.parts import Part, PartsAnswer
from octavo._server.protocol.choices import Usage
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json
from octavo._server.protocol.order import Order

_SIGNATURE = "unsigned"
"""Clients send back only the thoughts that have one. It is never checked."""
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class MessageAnswer(PartsAnswer):
    def __init__(self, model_name: str, order: Order, request_id: str) -> None:
        super().__init__(order)
        self._blocks: list[Json] = []
        self._calls_are_whole: list[bool] = []
        self._message: Json = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def error_events(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error)

    def _begin(self, cached_tokens: int) -> None:
        (request,) = self._order.requests
        usage = _usage(Usage(len(request.prompt.token_ids), cached_tokens, 0, 0))
        self._emit("message_start", {"message": self._message | {"usage": usage}})

    def _ping(self) -> None:
        self._emit("ping", {})

    def _open(self, part: Part) -> None:
        block: Json
        if part.kind == "call":
            id_ = f"toolu_{secrets.token_hex(12)}"
            block = {"type": "tool_use", "id": id_, "name": part.name, "input": {}}
        elif part.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self._blocks.append(block)
        self._emit("content_block_start", {"index": part.index, "content_block": block})

    def _grow(self, part: Part, text: str) -> None:
        kind, name = _DELTAS[part.kind]
        delta = {"type": kind, name: text}
        self._emit("content_block_delta", {"index": part.index, "delta": delta})

    def _close(self, part: Part) -> None:
        block, text = self._blocks[-1], "".join(part.pieces)
        if part.kind == "call":
            block["input"] = Raw(text) if part.is_whole else {}
            self._calls_are_whole.append(part.is_whole)
        elif part.kind == "reasoning":
            block |= {"thinking": text, "signature": _SIGNATURE}
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._emit("content_block_delta", {"index": part.index, "delta": delta})
        else:
            block["text"] = text
        self._emit("content_block_stop", {"index": part.index})

    def _end(self, usage: Usage) -> Json:
        reason = self._why_it_stopped(usage)
        sequence = self._stop_reason if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self._emit("message_delta", {"delta": ending, "usage": _usage(usage)})
        self._emit("message_stop", {})
        return self._message | ending | {"usage": _usage(usage)}

    def _why_it_stopped(self, usage: Usage) -> str:
        """A reply with a broken call counts as cut short, which tells clients not to run it."""
        if self._finish_reason == "length":
            has_used_all = usage.completion == self._order.params.max_tokens
            return "max_tokens" if has_used_all else "model_context_window_exceeded"
        if self._calls_are_whole:
            return "tool_use" if all(self._calls_are_whole) else "max_tokens"
        return "stop_sequence" if isinstance(self._stop_reason, str) else "end_turn"


def error_body(error: ApiError) -> bytes:
    message = str(error)
    if error.excess is not None:  # Clients know these words, and then shorten the conversation.
        message = "prompt is too long: {} tokens > {} maximum. ".format(*error.excess) + message
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    details = {"type": _ERROR_KINDS.get(error.status, usual), "message": message}
    return encode({"type": "error", "error": details})


def _usage(usage: Usage) -> Json:
    """The three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
    }

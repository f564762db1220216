"""OpenAI's /v1/chat/completions, with vLLM's additions."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from octavo._reply.events import Arguments, CallBegun, CallEnded, Event, Reasoning, Text
from octavo._reply.tools import ToolChoice
from octavo._server.dialects.choosing import Alternatives, ChoicesAnswer, ChoosingBody, Extras
from octavo._server.dialects.dialect import Dialect, Parsed
from octavo._server.protocol import logprobs
from octavo._server.protocol.bodies import Budget, Count, Effort, Messages
from octavo._server.protocol.choices import Delta
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Conversation, Json
from octavo._server.protocol.order import Order

_NAMED = '{"type": "function", "function": {"name": ...}}'


class ChatBody(ChoosingBody, kw_only=True):
    messages: Messages
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    thinking_token_budget: Budget = -1
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    add_special_tokens: bool = False


class Chat(Dialect[ChatBody]):
    PATH = "/v1/chat/completions"
    BODY = ChatBody

    def parse(self, body: ChatBody, recalled: bytes) -> Parsed:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if body.thinking_token_budget >= 0 and self._options.reasoning_parser is None:
            message = "thinking_token_budget needs a server started with --reasoning-parser"
            raise ApiError(400, message, "thinking_token_budget")
        conversation = Conversation(
            messages=body.messages,
            tools=body.tools,
            tool_choice=_tool_choice(body.tool_choice, body.parallel_tool_calls),
            variables=body.chat_template_kwargs,
            reasoning_effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        own = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        generation = replace(
            body.choices_of(conversation, own),
            add_special_tokens=body.add_special_tokens,
            syntaxes=self._syntaxes,
            whole_calls=not self._options.stream_tool_arguments,
            thinking_budget=body.thinking_token_budget,
        )
        extras = body.extras(self._options, self._model.tokenizer)
        render = partial(_ChatAnswer, extras, include_reasoning=body.include_reasoning)
        return Parsed(generation, render)


class _ChatAnswer(ChoicesAnswer):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _STREAMED_OBJECT = "chat.completion.chunk"

    def __init__(
        self, extras: Extras, order: Order, request_id: str, *, include_reasoning: bool
    ) -> None:
        super().__init__(extras, order, request_id, include_reasoning=include_reasoning)
        self._is_streamed = order.delivery.stream
        self._endings: dict[int, str] = {}
        """The finish reasons that calls have given to choices."""

    def _content(self, delta: Delta) -> Json:
        # The role travels with the first token. Sent sooner, it would pass for that token.
        message: Json = {"role": "assistant"} if delta.is_first else {}
        choice: Json = {"delta" if self._is_streamed else "message": message, "logprobs": None}
        if delta.logprobs is not None:
            count = self._order.params.logprobs or 0
            scores = self._while_wanted(delta.logprobs)
            choice["logprobs"] = logprobs.chat_logprobs(self._names, delta.token_ids, scores, count)
        if self._is_plain:
            message["content"] = delta.text
            return choice

        message |= self._parts(delta.choice.index, self._reply(delta))
        if delta.finish_reason == "stop":
            choice["finish_reason"] = self._endings.get(delta.choice.index, "stop")
        return choice

    def _parts(self, choice: int, events: Sequence[Event]) -> Json:
        content, reasoning = [], []
        calls: dict[int, Json] = {}
        arguments: dict[int, list[str]] = {}
        for event in events:
            match event:
                case Text():
                    content.append(event.text)
                case Reasoning():
                    reasoning.append(event.text)
                case CallBegun():
                    calls[event.index] = self._call(event)
                case Arguments():
                    calls.setdefault(event.index, {"index": event.index, "function": {}})
                    arguments.setdefault(event.index, []).append(event.text)
                case CallEnded(is_whole=True):
                    self._endings.setdefault(choice, "tool_calls")
                case CallEnded():
                    self._endings[choice] = "length"
        for index, pieces in arguments.items():
            calls[index]["function"]["arguments"] = "".join(pieces)

        has_content = content or not (calls or self._is_streamed)
        message: Json = {"content": "".join(content) if has_content else None}
        if reasoning:
            message["reasoning"] = "".join(reasoning)
        if calls:
            message["tool_calls"] = list(calls.values())
        return message

    def _call(self, call: CallBegun) -> Json:
        return {
            **({"index": call.index} if self._is_streamed else {}),
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": ""},
        }


def _tool_choice(choice: str | Json, parallel: bool) -> ToolChoice:
    match choice:
        case "none" | "auto" | "required" as mode:
            return ToolChoice(mode, parallel=parallel)
        case {"type": "function"}:
            return ToolChoice("required", [_name(choice)], parallel=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as among, "tools": list(allowed)},
        }:
            return ToolChoice(among, list(map(_name, allowed)), parallel)
    message = f"tool_choice must be none, auto, required, {_NAMED}, or of the type allowed_tools"
    raise ApiError(400, message, "tool_choice")


def _name(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ApiError(400, f"tool_choice must name a function as {_NAMED}", "tool_choice")

"""From a request's body to work for the engine. Any thread may call it; tokenising is slow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from octavo import _checks
from octavo._checks import BadInput
from octavo._core.grammar import Grammar
from octavo._model import Model
from octavo._reply.grammar import reply_grammar
from octavo._reply.layout import Layout, make_layout
from octavo._reply.syntaxes import choose_syntaxes
from octavo._reply.tools import BadTools, Tool, ToolChoice
from octavo._requests.batch import make_batch
from octavo._requests.grammars import compile_grammar
from octavo._requests.prompts import Prompt, check_prompt, encode_chats
from octavo._requests.request import RequestMaker
from octavo._sampling import SamplingParams
from octavo._server.options import ServerOptions
from octavo._server.protocol import bodies, cost
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.order import Form, Order
from octavo._server.protocol.sampling import read_params
from octavo._text import lark
from octavo._text.chat import ChatOptions

_B = TypeVar("_B", bound=bodies.Body)


class Reader:
    """For a bad request, its methods raise `ApiError` or `BadInput`."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        self._model = model
        self._options = options
        self._maker = RequestMaker(model, options.seed)
        self._grammars = self._maker.grammars
        self._syntaxes = choose_syntaxes(
            model.tokenizer,
            options.chat_template,
            options.tool_call_parser,
            options.reasoning_parser,
        )
        if model.tokenizer is not None and model.end_token_ids:
            self._grammars.vocabulary()  # Now, while there is no stream for it to pause.

    def completion(self, data: bytes) -> Order:
        body = self._read(data, bodies.CompletionBody)
        prompt_only = body.echo and body.max_tokens == 0
        own: dict[str, Any] = {
            "max_tokens": 1 if prompt_only else body.max_tokens,
            "logprobs": body.logprobs,
        }
        if body.echo:
            self._model.require_tokenizer("echo")
            if body.prompt_logprobs is None:
                own["prompt_logprobs"] = body.logprobs
        defaults = {"max_tokens": 16} | self._model.recommended_sampling
        params, unenforced = read_params(body, own, defaults)

        inputs = _listed_prompts(body.prompt)
        self._check_count(len(inputs), params.n)
        texts = [each for each in inputs if isinstance(each, str)]
        encoded = iter(self._encode(texts, body.add_special_tokens) if texts else ())
        prompts = [
            Prompt(each, next(encoded), body.cache_salt)
            if isinstance(each, str)
            else Prompt(None, each, body.cache_salt)
            for each in inputs
        ]
        structure = params.structured_outputs
        source = None if structure is None else lark.whole_answer(structure)
        form = replace(_form(body), echo=body.echo, prompt_only=prompt_only)
        return self._order(form, prompts, params, source, Layout(), unenforced)

    def chat(self, data: bytes) -> Order:
        body = self._read(data, bodies.ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        own = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        defaults = {"max_tokens": None} | self._model.recommended_sampling
        params, unenforced = read_params(body, own, defaults)
        self._check_count(1, params.n)
        prompt = replace(
            self._chat_prompt(body, body.add_special_tokens), cache_salt=body.cache_salt
        )
        last = str(body.messages[-1].get("content"))
        try:
            layout = make_layout(
                self._syntaxes,
                self._model.require_tokenizer("chat"),
                _tools(body),
                _tool_choice(body),
                prompt=prompt.text or "",
                continued=last if body.continue_final_message else None,
                whole_calls=True,
            )
        except BadTools as error:
            raise ApiError(400, str(error), error.field) from None
        if layout.needs_special_tokens:
            params.skip_special_tokens = False
        source = reply_grammar(layout, params.structured_outputs)
        unenforced += layout.unenforced
        return self._order(_form(body), [prompt], params, source, layout, unenforced)

    def blame_a_tool(self, layout: Layout) -> None:
        """Raises for the first tool whose schema is refused on its own, if any. It is slow."""
        for name, schema in layout.functions.items():
            if schema is not None:
                source = lark.grammar({"start": lark.json_value(schema)})
                try:
                    compile_grammar(Grammar(self._grammars.vocabulary(), source))
                except BadInput as error:
                    raise ApiError(400, f"the tool {name[:100]!r}: {error}", "tools") from None

    def render_completion(self, data: bytes) -> list[dict[str, Any]]:
        """The tokens that each prompt would have. vllm-router chooses a replica by them."""
        return [{"token_ids": each.prompt.token_ids} for each in self.completion(data).requests]

    def render_chat(self, data: bytes) -> dict[str, Any]:
        return {"token_ids": self.chat(data).requests[0].prompt.token_ids}

    def tokenize(self, data: bytes) -> dict[str, Any]:
        body = self._read(data, bodies.TokenizeBody)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        special = body.add_special_tokens
        if body.prompt is None:
            tokens = self._chat_prompt(body, bool(special)).token_ids
        else:
            (tokens,) = self._encode([body.prompt], special is not False)
        pieces = self._model.require_tokenizer("/tokenize").pieces(skip_special_tokens=False)
        return {
            "count": len(tokens),
            "max_model_len": self._model.max_model_len,
            "tokens": tokens,
            "token_strs": [pieces.text([t]) for t in tokens] if body.return_token_strs else None,
        }

    def detokenize(self, data: bytes) -> dict[str, Any]:
        body = self._read(data, bodies.DetokenizeBody)
        _checks.in_vocabulary("tokens", body.tokens, self._model.vocab_size)
        tokenizer = self._model.require_tokenizer("/detokenize")
        return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}

    def check_model(self, name: str | None) -> None:
        if name and name not in self._options.model_names:
            served = ", ".join(self._options.model_names)
            raise ApiError(404, f"the model {name[:200]!r} is not served; use {served}", "model")

    def _read(self, data: bytes, kind: type[_B]) -> _B:
        body = bodies.read_body(data, kind)
        self.check_model(body.model)
        return body

    def _check_count(self, prompts: int, n: int) -> None:
        if n > self._options.max_n:
            raise ApiError(400, f"n is {n}, but the limit is {self._options.max_n} (--max-n)", "n")
        if prompts * n > (limit := self._options.max_queue_len):
            raise ApiError(
                400,
                f"the request has {prompts * n} completions, but the queue holds {limit} "
                "(--max-queue-len); send fewer at a time",
            )

    def _chat_prompt(
        self, body: bodies.ChatBody | bodies.TokenizeBody, add_special_tokens: bool
    ) -> Prompt:
        options = ChatOptions(
            template=self._options.chat_template,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools or None,
            variables=body.chat_template_kwargs,
            special_tokens_in_messages=self._options.special_tokens_in_messages,
            how_to_replace="start the server with --chat-template",
        )
        chats = [body.messages or ()]
        return encode_chats(self._model, chats, options, add_special_tokens=add_special_tokens)[0]

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        tokenizer = self._model.require_tokenizer("a text prompt")
        return tokenizer.encode(texts, add_special_tokens=add_special_tokens)

    def _order(
        self,
        form: Form,
        prompts: list[Prompt],
        params: SamplingParams,
        grammar_source: str | None,
        layout: Layout,
        unenforced: Sequence[str],
    ) -> Order:
        """Nothing is made for each completion until the cost of them all is known to be allowed."""
        price = cost.estimate(
            prompts,
            params,
            repeats_prompt=form.echo or form.return_token_ids,
            grammar_bytes=len(grammar_source or ""),
            vocab_size=self._model.vocab_size,
        )
        self._check_cost(price, prompts, params, form)
        grammar = None
        if grammar_source is not None:
            grammar = self._grammars.from_lark(grammar_source, prompts[0].cache_salt)
        each = [params] * len(prompts)
        requests = make_batch(
            self._maker, prompts, each, streamed=True, grammar=grammar, markup=layout.markup
        )
        return Order(
            form=form,
            params=params,
            requests=requests,
            cost=price,
            grammar=grammar,
            layout=layout,
            unenforced=unenforced,
        )

    def _check_cost(
        self, price: cost.Cost, prompts: list[Prompt], params: SamplingParams, form: Form
    ) -> None:
        """It counts the tokens that are sure to come. Others are counted as they do."""
        sure = max(params.min_tokens, (params.max_tokens or 0) if params.ignore_eos else 0, 1)
        longest = max(prompts, key=lambda prompt: len(prompt.token_ids))
        tokens = min(sure, max(self._model.max_model_len - len(longest.token_ids), 1))
        each = price.token + (0 if form.stream else price.scores)
        size = price.fixed + len(prompts) * params.n * tokens * each
        if size > self._options.max_request_memory:
            check_prompt(self._model, longest)  # If it is too long, that is the error to give.
            raise cost.too_costly(size, self._options.max_request_memory)


def _form(body: bodies.Generation) -> Form:
    return Form(
        request_id=body.request_id,
        stream=body.stream,
        stream_options=body.stream_options or bodies.StreamOptions(),
        return_token_ids=body.return_token_ids,
        return_prompt_logprobs=body.prompt_logprobs is not None,
    )


def _tools(body: bodies.ChatBody) -> list[Tool]:
    tools = []
    for index, tool in enumerate(body.tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                tools.append(Tool(name, function.get("parameters"), bool(function.get("strict"))))
            case _:
                form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise ApiError(400, f"tools[{index}] must be like {form}", "tools")
    return tools


def _tool_choice(body: bodies.ChatBody) -> ToolChoice:
    match body.tool_choice:
        case "none" | "auto" | "required" as mode:
            return ToolChoice(mode, parallel=body.parallel_tool_calls)
        case {"type": "function", "function": {"name": str(name)}}:
            return ToolChoice("required", [name], parallel=False)
    named = '{"type": "function", "function": {"name": ...}}'
    raise ApiError(400, f"tool_choice must be none, auto, required or {named}", "tool_choice")


def _listed_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    ids = sum(isinstance(each, int) for each in prompt)
    if 0 < ids < len(prompt):
        raise ApiError(400, "prompt must be a string, token ids, or a list of either", "prompt")
    return [prompt] if ids == len(prompt) else prompt

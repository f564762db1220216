"""From a generation to work for the engine. Any thread may call it; tokenising is slow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from octavo._checks import BadInput
from octavo._core.grammar import Grammar
from octavo._model import Model
from octavo._reply.grammar import reply_grammar
from octavo._reply.layout import Layout, make_layout
from octavo._reply.tools import Tool
from octavo._requests.batch import make_batch
from octavo._requests.grammars import compile_grammar
from octavo._requests.prompts import Prompt, check_prompt, with_priority
from octavo._requests.request import RequestMaker
from octavo._requests.token_rules import ThoughtBudget
from octavo._sampling import SamplingParams
from octavo._server.options import ServerOptions
from octavo._server.protocol import cost
from octavo._server.protocol.errors import ApiError, refusing_as
from octavo._server.protocol.generation import Conversation, Delivery, Generation, Json
from octavo._server.protocol.order import Order
from octavo._server.protocol.prompter import Prompter
from octavo._text import lark

_PRIORITY_HEADER = "X-Vllm-Priority"


class Planner:
    """For a bad request, its methods raise `ApiError` or `BadInput`."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        self._model = model
        self._options = options
        self._prompter = Prompter(model, options)
        self._maker = RequestMaker(model, options.seed)
        self._grammars = self._maker.grammars
        if model.tokenizer is not None and model.end_token_ids:
            self._grammars.vocabulary()  # Now, while there is no stream for it to pause.

    def prioritise(self, generation: Generation, headers: Mapping[str, str]) -> Generation:
        """The header replaces the field. Gateways add it whatever the server's policy is."""
        given = headers.get(_PRIORITY_HEADER)
        if given is None or not self._model.has_priorities:
            return generation
        if not re.fullmatch("[+-]?[0-9]{1,19}", given):
            raise ApiError(400, f"the header {_PRIORITY_HEADER} must be an integer of 64 bits")
        return replace(generation, priority=int(given))

    def order(self, generation: Generation, default_seed: int | None) -> Order:
        """Nothing is made for each completion until the cost of them all is known to be allowed."""
        params = self._sampling(generation)
        given, structure = generation.input, params.structured_outputs
        self._check_count(1 if isinstance(given, Conversation) else len(given), params.n)
        if isinstance(given, Conversation):
            prompts = [self._prompter.conversation(given, generation.add_special_tokens)]
            layout = self._layout(generation, given, prompts[0])
            params.skip_special_tokens &= not layout.needs_special_tokens
            with refusing_as("invalid_schema"):
                source = reply_grammar(layout, structure)
        else:
            prompts = self._prompter.prompts(given, generation.add_special_tokens)
            layout = Layout()
            with refusing_as("invalid_schema"):
                source = None if structure is None else lark.whole_answer(structure)
        prompts = [self._final_prompt(prompt, generation, params) for prompt in prompts]

        price = self._price(prompts, params, generation.delivery, len(source or ""))
        salt = generation.cache_salt
        grammar = None if source is None else self._grammars.from_lark(source, salt)
        requests = make_batch(
            self._maker,
            prompts,
            _for_each_prompt(params, len(prompts), default_seed),
            streamed=True,
            grammar=grammar,
            markup=layout.markup,
            budget=_limit_thought(generation.thinking_budget, layout),
        )
        return Order(
            delivery=generation.delivery,
            params=params,
            requests=requests,
            cost=price,
            grammar=grammar,
            layout=layout,
            unenforced=[*generation.unenforced, *layout.unenforced],
        )

    def blame_a_tool(self, layout: Layout) -> None:
        """Raises for the first tool whose schema is refused on its own, if any. It is slow."""
        for name, schema in layout.functions.items():
            if schema is not None:
                source = lark.grammar({"start": lark.json_value(schema)})
                try:
                    compile_grammar(Grammar(self._grammars.vocabulary(), source))
                except BadInput as error:
                    message = f"the tool {name[:100]!r}: {error}"
                    raise ApiError(400, message, "tools", reason="invalid_schema") from None

    def _sampling(self, generation: Generation) -> SamplingParams:
        defaults = {"max_tokens": generation.default_max_tokens} | self._model.recommended_sampling
        params = SamplingParams(**{**defaults, **generation.sampling})
        limit = self._model.max_tokens_limit
        if limit is not None and (params.max_tokens is None or params.max_tokens > limit):
            return replace(params, max_tokens=limit)
        return params

    def _check_count(self, prompts: int, n: int) -> None:
        if n > self._options.max_n:
            raise ApiError(400, f"n is {n}, but the limit is {self._options.max_n} (--max-n)", "n")
        if prompts * n > (limit := self._options.max_queue_len):
            raise ApiError(
                400,
                f"the request has {prompts * n} completions, but the queue holds {limit} "
                "(--max-queue-len); send fewer at a time",
                reason="request_too_costly",
            )

    def _layout(self, generation: Generation, conversation: Conversation, prompt: Prompt) -> Layout:
        is_continued = conversation.continue_final_message
        return make_layout(
            generation.syntaxes,
            self._model.require_tokenizer("chat"),
            _tools([*conversation.tools, *conversation.loaded_tools]),
            conversation.tool_choice,
            prompt=prompt.text or "",
            continued=str(conversation.messages[-1].get("content")) if is_continued else None,
            whole_calls=generation.whole_calls,
        )

    def _final_prompt(
        self, prompt: Prompt, generation: Generation, params: SamplingParams
    ) -> Prompt:
        if generation.truncation is not None:
            prompt = self._prompter.truncate(
                prompt, generation.truncation, params.max_tokens or 1, generation.add_special_tokens
            )
        salted = replace(prompt, cache_salt=generation.cache_salt)
        return with_priority(self._model, salted, generation.priority)

    def _price(
        self, prompts: list[Prompt], params: SamplingParams, delivery: Delivery, grammar_bytes: int
    ) -> cost.Cost:
        """Its check counts the tokens that are sure to come. Others are counted as they do."""
        price = cost.estimate(
            prompts,
            params,
            delivery,
            grammar_bytes=grammar_bytes,
            vocab_size=self._model.vocab_size,
        )
        sure = max(params.min_tokens, (params.max_tokens or 0) if params.ignore_eos else 0, 1)
        longest = max(prompts, key=lambda prompt: len(prompt.token_ids))
        tokens = min(sure, max(self._model.max_model_len - len(longest.token_ids), 1))
        each = price.token + (0 if delivery.stream else price.scores)
        size = price.fixed + len(prompts) * params.n * tokens * each
        if size > self._options.max_request_memory:
            check_prompt(self._model, longest)  # If it is too long, that is the error to give.
            raise cost.too_costly(size, self._options.max_request_memory)
        return price


def _for_each_prompt(
    params: SamplingParams, prompts: int, default_seed: int | None
) -> list[SamplingParams]:
    """A prompt's completions take the `n` seeds from its own on, so no two share a default."""
    if default_seed is None or params.seed is not None:
        return [params] * prompts
    return [replace(params, seed=default_seed + index * params.n) for index in range(prompts)]


def _limit_thought(tokens: int | None, layout: Layout) -> ThoughtBudget | None:
    if tokens is None or tokens < 0 or layout.thought_marks is None:
        return None
    opener, closer = layout.thought_marks
    only_at_start = layout.syntax.THINKS_ONLY_AT_START
    return ThoughtBudget(tokens, opener, closer, layout.thought_has_begun, only_at_start)


def _tools(given: Sequence[Json]) -> list[Tool]:
    tools = []
    for index, tool in enumerate(given):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                tools.append(Tool(name, function.get("parameters"), bool(function.get("strict"))))
            case _:
                form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise ApiError(400, f"tools[{index}] must be like {form}", "tools")
    return tools

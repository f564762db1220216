"""A user's request, and the engine requests that carry it out: one for each completion."""

import dataclasses
import itertools
import random
from dataclasses import dataclass
from typing import NamedTuple

from octavo import _checks
from octavo._checks import BadInput
from octavo._core import engine as native
from octavo._core.grammar import Grammar
from octavo._model import Model
from octavo._outputs import RequestOutput
from octavo._requests.completion import Completion
from octavo._requests.grammars import Grammars, compile_grammar
from octavo._requests.prompts import Prompt, check_prompt
from octavo._requests.token_rules import ThoughtBudget, with_rules
from octavo._sampling import SamplingParams
from octavo._text.markup import PLAIN, Markup


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    engine_requests: list[native.Request]
    completions: dict[int, Completion]
    """By engine request id, in order of index."""

    def output(self) -> RequestOutput:
        completions = list(self.completions.values())
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=completions[0].prompt_logprobs(),
            outputs=[completion.output() for completion in completions],
            finished=all(completion.finish_reason for completion in completions),
            num_cached_tokens=completions[0].num_cached_tokens,
        )


class Checked(NamedTuple):
    """A private copy of parameters that suit the model, which any number of requests share."""

    params: SamplingParams
    biases: native.Biases
    grammar: Grammar | None


class RequestMaker:
    """Hands out ids and seeds. No id is used twice, so a late event can never be misdelivered."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self.grammars = Grammars(model)
        self._seeds = random.Random(seed)
        self._request_ids = itertools.count()
        self._engine_ids = itertools.count()
        self._cache_epoch = 0

    def move_to(self, model: Model) -> None:
        """To the same model in a new engine. Ids and seeds go on from where they were."""
        self._model = model

    def forget_prefixes(self) -> None:
        """Later requests get another salt. The old pages are then the first to be evicted."""
        self._cache_epoch += 1

    def check(
        self,
        params: SamplingParams,
        grammar: Grammar | None = None,
        budget: ThoughtBudget | None = None,
    ) -> Checked:
        """A `grammar` takes the place of `params.structured_outputs`. The caller compiles it."""
        params = dataclasses.replace(params)  # Checks it again, in case it has been changed.
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            _checks.in_vocabulary(name, getattr(params, name) or (), self._model.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._model.max_logprobs:
                _checks.reject(name, f"at most max_logprobs ({self._model.max_logprobs})", count)
        if params.stop:
            self._model.require_tokenizer("stop")
        if grammar is None and params.structured_outputs is not None:
            grammar = self.grammars.for_answer(params.structured_outputs)
            compile_grammar(grammar)
        if grammar is not None and (params.ignore_eos or params.min_tokens):
            raise BadInput(
                "a grammar decides where its answer ends; leave out ignore_eos and min_tokens"
            )
        grammar = with_rules(self._model, grammar, params.bad_words or (), budget)
        return Checked(params, native.Biases(params.logit_bias or {}), grammar)

    def make(
        self,
        prompt: Prompt,
        checked: Checked,
        *,
        streamed: bool = False,
        markup: Markup = PLAIN,
    ) -> Request:
        check_prompt(self._model, prompt)
        params, _, grammar = checked
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request = Request(str(next(self._request_ids)), prompt, [], {})
        tokenizer = self._model.tokenizer if params.detokenize else None
        for index in range(params.n):
            id_ = next(self._engine_ids)
            engine_request = self._engine_request(id_, index, prompt, checked, seed)
            if grammar is not None:
                grammar.constrain(engine_request)
            request.engine_requests.append(engine_request)
            request.completions[id_] = Completion(
                index, params, tokenizer, streamed=streamed, markup=markup
            )
        return request

    def _engine_request(
        self, id_: int, index: int, prompt: Prompt, checked: Checked, seed: int
    ) -> native.Request:
        model, params = self._model, checked.params
        end_ids = () if params.ignore_eos else model.end_token_ids
        room = model.max_model_len - len(prompt.token_ids)
        return native.Request(
            id=id_,
            prompt=prompt.token_ids,
            seed=(seed + index) % 2**64,
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=min(params.min_tokens, room),
            stop_token_ids=sorted({*end_ids, *(params.stop_token_ids or ())}),
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=min(params.top_k, model.vocab_size),
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=checked.biases,
            allowed_token_ids=params.allowed_token_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs if index == 0 else None,
            cache_salt=f"{self._cache_epoch}:{prompt.cache_salt}",
            priority=prompt.priority,
        )

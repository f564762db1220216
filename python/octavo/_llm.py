"""`LLM`: offline generation."""

import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from octavo import _checks
from octavo._model import Model, load_model
from octavo._options import EngineOptions
from octavo._outputs import RequestOutput
from octavo._requests.batch import Progress, make_batch, run_batch
from octavo._requests.prompts import Prompt, PromptInput, encode_chats, encode_prompts
from octavo._requests.request import RequestMaker
from octavo._sampling import SamplingParams
from octavo._stall import HungStep, never_close, offline_step_timeout
from octavo._text.chat import ChatOptions
from octavo._text.messages import Message

_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model and its cache. Their memory is freed with the last reference to it.

    `model` and `tokenizer` are hub names or folders. The options have vLLM's meanings:

    - the model: `revision`, `dtype`, `load_format`, `hf_overrides`, `skip_tokenizer_init`,
      `max_model_len`, `trust_remote_code`, `quantization`;
    - the device: `device`, `gpu_memory_utilization`, `enforce_eager`, `tensor_parallel_size`,
      `attention_math`;
    - the cache: `kv_cache_dtype`, `block_size`, `num_gpu_blocks_override`, `enable_prefix_caching`,
      `kv_cache_dtype_skip_layers`, and Octavo's own `kv_scales`;
    - the steps: `max_num_batched_tokens`, `target_itl_ms`, `max_num_seqs`,
      `enable_chunked_prefill`, `seed`, and Octavo's own `step_timeout`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        checked = EngineOptions.from_keywords(model, {"tokenizer": tokenizer, **options})
        self._model = load_model(checked)
        self._maker = RequestMaker(self._model, checked.seed)
        self._one_call_at_a_time = threading.Lock()
        self._process = os.getpid()
        self._step_timeout = offline_step_timeout(checked)
        self._closer = weakref.finalize(self, _close, self._model, self._process)  # Also at exit.

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes each prompt, a string or `{"prompt_token_ids": [...]}`, in input order.

        `sampling_params` is one for all or one for each; None takes generation_config.json's
        values. If any request is bad, this raises ValueError and none of them runs.
        """
        is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        inputs: list[Any] = [prompts] if is_one else list(prompts)
        if sampling_params is None:
            sampling_params = self._model.default_sampling()
        return self._run(encode_prompts(self._model, inputs), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        special_tokens_in_messages: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them, through the chat template.

        Without `sampling_params`, an answer may run to the model's length. A special token's name
        in a message is text, unless `special_tokens_in_messages` is set.
        """
        options = ChatOptions(
            template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            variables=chat_template_kwargs or {},
            special_tokens_in_messages=special_tokens_in_messages,
        )
        conversations: Sequence[Any] = [messages]
        match messages:
            case [[*_], *_]:
                conversations = messages
        if sampling_params is None:
            sampling_params = self._model.default_sampling(max_tokens=None)
        prompts = encode_chats(self._model, conversations, options)
        return self._run(prompts, sampling_params, use_tqdm)

    def _run(self, prompts: list[Prompt], params: _Params, use_tqdm: bool) -> list[RequestOutput]:
        if os.getpid() != self._process:
            raise RuntimeError(
                "an LLM does not survive a fork; make it in the process that uses it"
            )
        with self._one_call_at_a_time:
            requests = make_batch(self._maker, prompts, _one_for_each(params, len(prompts)))
            total = sum(len(request.completions) for request in requests)
            # With miniters=0 the bar redraws on time, and so shows speed while nothing finishes.
            with tqdm(desc="Generating", total=total, miniters=0, disable=not use_tqdm) as bar:
                start = time.perf_counter()

                def show(progress: Progress) -> None:
                    speed = progress.tokens / (time.perf_counter() - start)
                    bar.set_postfix_str(f"{speed:,.0f} tokens/s", refresh=False)
                    bar.update(progress.finished - bar.n)

                try:
                    run_batch(self._model.engine, requests, show, self._step_timeout)
                except HungStep:
                    self._closer.detach()
                    raise
            self._model.warn()
        return [request.output() for request in requests]


def _close(model: Model, owner_process: int) -> None:
    if os.getpid() == owner_process:
        model.engine.close()
    else:  # A forked child lacks the engine's thread, and must never try to join it.
        never_close(model.engine)


def _one_for_each(params: object, count: int) -> Sequence[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        _checks.reject("sampling_params", "a SamplingParams or a list of them", params)
    if len(params) != count:
        raise ValueError(
            f"there are {count} prompts and {len(params)} sampling_params; "
            "pass one for all, or one for each"
        )
    return params

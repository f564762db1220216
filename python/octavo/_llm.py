"""`LLM`: offline generation."""

import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from octavo import _checks
from octavo._metrics.snapshot import Metric, snapshot
from octavo._model import Model
from octavo._options import EngineOptions
from octavo._outputs import RequestOutput
from octavo._public_tokenizer import PublicTokenizer
from octavo._requests.batch import Progress, make_batch, run_batch
from octavo._requests.prompts import Prompt, encode_chats, encode_prompts, with_priority
from octavo._requests.request import RequestMaker
from octavo._resident import Resident
from octavo._sampling import SamplingParams
from octavo._stall import HungStep
from octavo._text.chat import ChatOptions
from octavo._text.messages import Message, conversations_in
from octavo._vllm.keywords import refuse_adapter
from octavo.inputs import PromptType

_Params = SamplingParams | Sequence[SamplingParams] | None
_FORMATS = ("auto", "string")


class LLM:
    """A loaded model and its cache. Their memory is freed with the last reference to it.

    `model` and `tokenizer` are hub names or folders. The options have vLLM's meanings:

    - the model: `revision`, `tokenizer_revision`, `download_dir`, `dtype`, `load_format`,
      `hf_overrides`, `skip_tokenizer_init`, `max_model_len`, `trust_remote_code`, `quantization`;
    - sampling: `generation_config`, `override_generation_config`, `max_logprobs`, `seed`;
    - the device: `device`, `gpu_memory_utilization`, `enforce_eager`, `tensor_parallel_size`,
      `attention_math`, `batch_invariant`;
    - the cache: `kv_cache_dtype`, `block_size`, `num_gpu_blocks_override`, `enable_prefix_caching`,
      `kv_cache_dtype_skip_layers`, `kv_offloading_size`, and Octavo's own `kv_scales`;
    - the steps: `max_num_batched_tokens`, `target_itl_ms`, `max_num_seqs`, `scheduling_policy`,
      `enable_chunked_prefill`, `speculative_config`, and Octavo's own `step_timeout`.

    Any other option of vLLM's is passed over with a line in the log, or refused with TypeError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        checked = EngineOptions.from_keywords(model, {"tokenizer": tokenizer, **options})
        self._resident = Resident(checked)
        self._one_call_at_a_time = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineOptions) -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, a string, token ids or `{"prompt_token_ids": [...]}`, in order.

        `sampling_params` is one for all or one for each; None takes generation_config.json's
        values. So is `priority`, which needs `scheduling_policy="priority"`; lower goes first. If
        any request is bad, this raises ValueError and none of them runs.
        """
        refuse_adapter(lora_request)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        encoded = _prioritised(self._model, encode_prompts(self._model, _listed(prompts)), priority)
        return self._run(encoded, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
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
        refuse_adapter(lora_request)
        _checks.choice("chat_template_content_format", chat_template_content_format, _FORMATS)
        options = ChatOptions(
            template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            variables=chat_template_kwargs or {},
            special_tokens_in_messages=special_tokens_in_messages,
        )
        if sampling_params is None:
            sampling_params = self._model.default_sampling(max_tokens=None)
        prompts = encode_chats(self._model, conversations_in(messages), options)
        return self._run(_prioritised(self._model, prompts, priority), sampling_params, use_tqdm)

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._model.require_tokenizer("get_tokenizer"))

    def get_default_sampling_params(self) -> SamplingParams:
        return self._model.default_sampling()

    def get_metrics(self) -> list[Metric]:
        """Since the `LLM` was made. It does not wait for a call that another thread is making."""
        self._resident.require_own_process()
        return list(snapshot(self._resident.metrics.collect()))

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """No later request reuses what earlier ones computed, on the device or in the host tier.

        The arguments are vLLM's, and change nothing. Running requests go on.
        """
        self._maker.forget_prefixes()
        return True

    def sleep(self, level: int = 1) -> None:
        """At levels 1 and 2 alike, frees the weights and the cache. Level 0 frees nothing."""
        with self._turn():
            self._resident.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Reads the weights again. Returns whether it is awake: `tags` may name only a part."""
        with self._turn():
            return self._resident.wake_up(tags)

    @property
    def _model(self) -> Model:
        return self._resident.model

    @property
    def _maker(self) -> RequestMaker:
        return self._resident.maker

    def _turn(self) -> threading.Lock:
        self._resident.require_own_process()  # In a forked child, the lock may be held for ever.
        return self._one_call_at_a_time

    def _run(self, prompts: list[Prompt], params: _Params, use_tqdm: bool) -> list[RequestOutput]:
        resident = self._resident
        with self._turn():
            resident.require_awake()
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
                    engine = resident.model.engine
                    run_batch(engine, requests, show, resident.step_timeout, resident.metrics)
                except HungStep:
                    resident.abandon()
                    raise
            self._model.warn()
        return [request.output() for request in requests]


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and type(listed[0]) is int else listed


def _prioritised(model: Model, prompts: list[Prompt], priority: object) -> list[Prompt]:
    if priority is None:
        return prompts
    priorities = list(priority) if isinstance(priority, Iterable) else [priority] * len(prompts)
    if len(priorities) != len(prompts):
        raise ValueError(
            f"there are {len(prompts)} prompts and {len(priorities)} priorities; "
            "pass one for all, or one for each"
        )
    return [with_priority(model, *pair) for pair in zip(prompts, priorities, strict=True)]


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

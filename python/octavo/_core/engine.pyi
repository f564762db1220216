from collections.abc import Mapping, Sequence
from typing import Literal

import octavo._core.model
import octavo._core.spec


MAX_LOGPROBS: int = 20

MAX_DRAFTS: int = 15

MAX_LOOKUP: int = 64

class Speculation:
    """src/engine/config.h explains each option."""

    def __init__(self, *, max_drafts: int = 0, is_fixed: bool = False, drafter: octavo._core.spec.ModelSpec | None = None, lookup_min: int = 1, lookup_max: int = 1) -> None: ...

    @property
    def max_drafts(self) -> int: ...

    @property
    def is_fixed(self) -> bool: ...

    @property
    def drafter(self) -> octavo._core.spec.ModelSpec | None: ...

    @property
    def lookup_min(self) -> int: ...

    @property
    def lookup_max(self) -> int: ...

class EngineConfig:
    """src/engine/config.h explains each option."""

    def __init__(self, *, device: str = 'cpu', cache_formats: Sequence[octavo._core.model.CacheFormat] = [], max_model_len: int = 0, fit_model_len: bool = False, max_num_batched_tokens: int | None = None, target_itl_ms: float | None = None, max_num_seqs: int = 256, enable_chunked_prefill: bool = True, enable_prefix_caching: bool = True, page_size: int = 16, num_pages: int | None = None, kv_offloading_size: float = 0.0, gpu_memory_utilization: float = 0.9, attention_math: octavo._core.model.Math = octavo._core.model.Math.exact, batch_invariant: bool = False, enforce_eager: bool = False, speculation: Speculation = ..., tensor_parallel_size: int = 1, ranks_share_gpu: bool = False) -> None: ...

    @property
    def device(self) -> str: ...

    @property
    def cache_formats(self) -> list[octavo._core.model.CacheFormat]: ...

    @property
    def max_model_len(self) -> int: ...

    @property
    def fit_model_len(self) -> bool: ...

    @property
    def max_num_batched_tokens(self) -> int | None: ...

    @property
    def target_itl_ms(self) -> float | None: ...

    @property
    def max_num_seqs(self) -> int: ...

    @property
    def enable_chunked_prefill(self) -> bool: ...

    @property
    def enable_prefix_caching(self) -> bool: ...

    @property
    def page_size(self) -> int: ...

    @property
    def num_pages(self) -> int | None: ...

    @property
    def kv_offloading_size(self) -> float: ...

    @property
    def gpu_memory_utilization(self) -> float: ...

    @property
    def attention_math(self) -> octavo._core.model.Math: ...

    @property
    def batch_invariant(self) -> bool: ...

    @property
    def enforce_eager(self) -> bool: ...

    @property
    def speculation(self) -> Speculation: ...

    @property
    def tensor_parallel_size(self) -> int: ...

    @property
    def ranks_share_gpu(self) -> bool: ...

class Biases:
    """A logit_bias, which any number of requests can share."""

    def __init__(self, by_token: Mapping[int, float]) -> None: ...

class Request:
    """
    One completion of one prompt. src/engine/submission.h explains each option.
    """

    def __init__(self, *, id: int, prompt: Sequence[int], seed: int, max_tokens: int | None = None, min_tokens: int = 0, stop_token_ids: Sequence[int] = (), temperature: float = 1.0, top_p: float = 1.0, top_k: int = 0, min_p: float = 0.0, presence_penalty: float = 0.0, frequency_penalty: float = 0.0, repetition_penalty: float = 1.0, logit_bias: Biases | None = None, allowed_token_ids: Sequence[int] | None = None, logprobs: int | None = None, prompt_logprobs: int | None = None, cache_salt: str = '', priority: int = 0) -> None: ...

class Logprobs:
    """One position, before penalties and temperature."""

    @property
    def token(self) -> int: ...

    @property
    def logprob(self) -> float: ...

    @property
    def rank(self) -> int:
        """1 for the likeliest token."""

    @property
    def top(self) -> list[tuple[int, float]]:
        """(token, logprob), likeliest first."""

class Event:
    """
    A request's new token, or its end, or both. Only its last has a finish reason.
    """

    @property
    def id(self) -> int: ...

    @property
    def token(self) -> int | None:
        """None only with abort and error. With stop, it is the stop token."""

    @property
    def logprobs(self) -> Logprobs | None: ...

    @property
    def draft(self) -> int | None:
        """The token that was proposed in place of `token`, if any."""

    @property
    def draft_depth(self) -> int:
        """How many drafts came before that one."""

    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """
        With the first token, if asked for: one for each prompt token but the first.
        """

    @property
    def num_cached_tokens(self) -> int: ...

    @property
    def queue_seconds(self) -> float: ...

    @property
    def finish_reason(self) -> Literal['stop', 'length', 'abort', 'error'] | None: ...

    @property
    def message(self) -> str: ...

class Info:
    @property
    def kernels(self) -> str: ...

    @property
    def device_name(self) -> str: ...

    @property
    def num_pages(self) -> int:
        """
        The cache's frames, which are pages where all layers keep the same tokens.
        """

    @property
    def token_capacity(self) -> int:
        """The longest request that the cache holds."""

    @property
    def request_capacity(self) -> int:
        """
        How many requests it holds at once, of that length or max_model_len if that is less.
        """

    @property
    def windows(self) -> list[int]:
        """The lengths of those that give their pages back."""

    @property
    def has_states(self) -> bool: ...

    @property
    def cache_bytes(self) -> int: ...

    @property
    def num_host_pages(self) -> int:
        """The host tier's frames."""

    @property
    def host_bytes(self) -> int: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def activation_bytes(self) -> int: ...

    @property
    def max_drafts(self) -> int: ...

    @property
    def max_num_batched_tokens(self) -> int: ...

class Stats:
    """A snapshot, no older than the last event."""

    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    @property
    def free_pages(self) -> int: ...

    @property
    def cached_pages(self) -> int: ...

    @property
    def held_pages(self) -> int: ...

    @property
    def saved_states(self) -> int: ...

    @property
    def preemptions(self) -> int: ...

    @property
    def prefix_queries(self) -> int: ...

    @property
    def prefix_hits(self) -> int: ...

    @property
    def free_host_pages(self) -> int: ...

    @property
    def cached_host_pages(self) -> int: ...

    @property
    def held_host_pages(self) -> int: ...

    @property
    def host_queries(self) -> int: ...

    @property
    def host_hits(self) -> int: ...

    @property
    def host_stores(self) -> int: ...

    @property
    def host_loads(self) -> int: ...

    @property
    def host_waits(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def steps_too_slow(self) -> int: ...

    @property
    def drafted_decodes(self) -> int: ...

    @property
    def drafts(self) -> int: ...

    @property
    def accepted_drafts(self) -> list[int]:
        """By their place among their decode's."""

    @property
    def computed_tokens(self) -> int: ...

class Engine:
    """
    Generates on a thread of its own, which never takes the GIL. Any thread may call any method, and none waits for a running step.
    """

    def __init__(self, model: octavo._core.spec.ModelSpec, config: EngineConfig, weights: Mapping[str, octavo._core.model.StoredTensor] | None, drafter_weights: Mapping[str, octavo._core.model.StoredTensor] | None = None) -> None:
        """
        Loads the model without the GIL; Ctrl-C interrupts it. None makes random weights.
        """

    def add(self, requests: Sequence[Request]) -> None:
        """Queues all of them, in order, or raises ValueError and queues none."""

    def abort(self, ids: Sequence[int]) -> None:
        """Ends each, unless it ends by itself first. Unknown ids are ignored."""

    def poll(self, timeout: float) -> list[Event]:
        """
        Every event since the last call, after waiting up to so many seconds for the first. Once the engine has failed or is closed, and no event is left, it raises.
        """

    def info(self) -> Info: ...

    def weight_kinds(self) -> str: ...

    def saturated(self) -> list[list[int]]:
        """
        For each layer, the elements of K and of V that were too large for its cache.
        """

    def experts_reached(self) -> tuple[int, int]:
        """
        (experts, routings) so far. Their ratio is the mean number of experts that a step reaches in a layer.
        """

    def stats(self) -> Stats: ...

    def close(self) -> None: ...

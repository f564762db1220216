"""The native engine. It speaks token ids; text and files belong to Python.

Dtypes are named "float32", "float16", "bfloat16", "fp8_e4m3" and "fp8_e5m2". A bad value raises
ValueError, too little memory MemoryError, and a failed device or a closed engine RuntimeError, each
with a one-line message. An integer that does not fit its C type (32 bits, or unsigned 64 for ids
and seeds) raises TypeError.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, final

_Weights: TypeAlias = Mapping[str, tuple[memoryview, str, Sequence[int]]]
_HeadNumbers: TypeAlias = tuple[list[float], list[float]]  # of K and of V, one a KV head

MAX_LOGPROBS: int
"""The most alternatives that one position can report."""

@final
class ModelConfig:
    """A Llama-family decoder."""

    def __init__(
        self,
        *,
        vocab_size: int,
        hidden_size: int,
        intermediate_size: int,
        num_layers: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,  # need not be hidden_size / num_heads
        norm_epsilon: float,
        qkv_bias: bool,
        qk_norm: bool,
        tied_embeddings: bool,
        windows: Sequence[int],  # one a layer: the keys a token sees, itself included; 0 is all
        rope_inverse_frequencies: Sequence[float],  # head_dim / 2 of them, already scaled
        rope_attention_factor: float,  # multiplies every cosine and sine
        dtype: str,  # "bfloat16" or "float16": weights that are not FP8 are converted to it
        quantize: bool = False,  # the layers' matrices become FP8, if they are not stored so
        # How the input of an FP8 matrix is rounded, on a device that multiplies in FP8.
        rounding: Literal["none", "fixed", "per_row", "per_group"] = "none",
    ) -> None: ...

@final
class CacheFormat:
    """How one layer stores its keys and values. Real value = stored value * scale."""

    def __init__(
        self,
        dtype: str,
        k_scales: Sequence[float] = (),  # one a KV head; all 1 if empty
        v_scales: Sequence[float] = (),
        mixes_keys: bool = False,  # queries and keys go through a Walsh-Hadamard transform first
    ) -> None: ...

@final
class EngineConfig:
    """The options have vLLM's meanings."""

    def __init__(
        self,
        *,
        device: Literal["cpu", "cuda"],
        cache_formats: Sequence[CacheFormat],  # one a layer
        max_model_len: int,
        # None is 512 on the CPU and 8192 on a GPU, and without chunked prefill at least
        # max_model_len; a smaller number is then refused.
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int = 256,
        enable_chunked_prefill: bool = True,
        enable_prefix_caching: bool = True,
        page_size: int = 16,  # vLLM's block_size
        num_pages: int | None = None,  # vLLM's num_gpu_blocks_override
        # The share of a GPU's total memory, or of the host's available memory, to use at most.
        gpu_memory_utilization: float = 0.9,
        fast_math: bool = False,  # attention may multiply in FP8
        enforce_eager: bool = False,
        target_itl_ms: float | None = None,
        tensor_parallel_size: int = 1,
        ranks_share_gpu: bool = False,  # for testing; else rank r takes GPU r
    ) -> None: ...

@final
class Request:
    """One completion of one prompt. For n > 1, add n requests with different seeds."""

    def __init__(
        self,
        *,
        id: int,  # free for reuse once `poll` has returned its last event
        prompt: Sequence[int],
        seed: int,  # in [0, 2**64)
        max_tokens: int | None = None,  # None runs to max_model_len, or until the cache is full
        min_tokens: int = 0,  # until then, no stop token can be drawn
        stop_token_ids: Sequence[int] = (),  # the end-of-sequence ids too, unless they are ignored
        temperature: float = 1.0,  # below 1e-5 is greedy
        top_p: float = 1.0,
        top_k: int = 0,  # 0 or -1 is off
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] = {},
        allowed_token_ids: Sequence[int] | None = None,
        logprobs: int | None = None,  # alternatives a position, 0 to MAX_LOGPROBS
        prompt_logprobs: int | None = None,
        cache_salt: str = "",  # only requests with equal salts share cached prefixes
    ) -> None: ...

@final
class Logprobs:
    """One position, under the model's own distribution: before penalties and temperature."""

    @property
    def token(self) -> int: ...
    @property
    def logprob(self) -> float: ...
    @property
    def rank(self) -> int:
        """1 for the likeliest token."""
    @property
    def top(self) -> list[tuple[int, float]]:
        """(token, logprob), likeliest first. It holds `token` only if that is among the top."""

@final
class Event:
    """One new token of a request, or its end, or both. Every added request gets exactly one event
    with a finish reason, and it is that request's last."""

    @property
    def id(self) -> int: ...
    @property
    def token(self) -> int | None:
        """None only with "abort" and "error". With "stop", this is the stop token."""
    @property
    def logprobs(self) -> Logprobs | None:
        """Of `token`, if asked for."""
    @property
    def prompt_logprobs(self) -> list[Logprobs]:
        """With the first token, if asked for: one for each prompt token but the first."""
    @property
    def num_cached_tokens(self) -> int:
        """Prompt tokens that came from the prefix cache."""
    @property
    def queue_seconds(self) -> float:
        """With a token: how long the request waited for its first chunk."""
    @property
    def finish_reason(self) -> Literal["stop", "length", "abort", "error"] | None: ...
    @property
    def message(self) -> str:
        """With "error", what went wrong with this request."""

@final
class Info:
    @property
    def kernels(self) -> str:
        """Such as "cpu avx2"."""
    @property
    def device_name(self) -> str: ...
    @property
    def num_pages(self) -> int: ...
    @property
    def token_capacity(self) -> int:
        """num_pages * page_size."""
    @property
    def cache_bytes(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def activation_bytes(self) -> int:
        """All other device memory."""
    @property
    def max_num_batched_tokens(self) -> int: ...

@final
class Stats:
    """A snapshot, no older than the last event. free + cached + held = all pages."""

    @property
    def running(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    @property
    def free_pages(self) -> int: ...
    @property
    def cached_pages(self) -> int:
        """Held by no request, and kept for their prefix until the room is needed."""
    @property
    def held_pages(self) -> int: ...
    @property
    def preemptions(self) -> int: ...
    @property
    def prefix_queries(self) -> int:
        """Prompt tokens that were looked up in the prefix cache."""
    @property
    def prefix_hits(self) -> int:
        """Prompt tokens that were found there."""
    @property
    def steps(self) -> int: ...
    @property
    def steps_too_slow(self) -> int:
        """Those that passed `target_itl_ms` although they could not have been smaller."""
    @property
    def computed_tokens(self) -> int:
        """Tokens that went through the model, recomputed ones included."""

@final
class Engine:
    """Generates on a thread of its own, which never takes the GIL. Any thread may call any method,
    and none waits for a running step."""

    def __init__(
        self,
        model: ModelConfig,
        config: EngineConfig,
        weights: _Weights | None,
    ) -> None:
        """Loads the model, with the GIL released; Ctrl-C interrupts it.

        `weights` maps a Hugging Face name, such as "model.layers.0.self_attn.q_proj.weight", to
        (bytes, dtype, shape), with dtype "float32", "float16" or "bfloat16", or "fp8_e4m3" for a
        matrix that has scales. None makes random weights. A tensor that is missing or misshapen is
        a ValueError that names it; one that the model does not use is never looked at, whatever its
        dtype. Nothing is referenced after the call. Pass slices of
        `memoryview(mmap.mmap(..., access=mmap.ACCESS_READ))`: their pages leave resident memory as
        soon as they are read.
        """

    def add(self, requests: Sequence[Request]) -> None:
        """Queues all of them, in order, or raises ValueError and queues none."""

    def abort(self, ids: Sequence[int]) -> None:
        """Ends each with "abort", unless it ends by itself first. Unknown ids are ignored."""

    def poll(self, timeout: float) -> list[Event]:
        """Every event since the last call, in order. If there is none, waits for up to `timeout`
        seconds (which may be inf) with the GIL released; Ctrl-C interrupts it. Once the engine has
        failed or is closed, and no event is left, it raises."""

    def info(self) -> Info: ...
    def weight_kinds(self) -> str:
        """How the layers' matrices are held, such as "bfloat16", "fp8" or "widened fp8"."""

    def saturated(self) -> list[list[int]]:
        """For each layer, the elements of K and of V so far that were too large for its cache."""

    def stats(self) -> Stats: ...
    def close(self) -> None:
        """Drops every request, stops the thread and frees the memory. It may be called twice."""

def kv_bounds(model: ModelConfig, weights: _Weights) -> list[_HeadNumbers]:
    """For each layer, magnitudes that no key or value can exceed, but for rounding."""

@final
class Trace:
    """What one run made of a text: enough to give the logits of every position."""

    @property
    def kernels(self) -> str: ...

@final
class Comparison:
    """One position of a trial run."""

    @property
    def logprob(self) -> float:
        """Of the target."""
    @property
    def divergence(self) -> float:
        """KL(reference ‖ trial), in nats, over the whole vocabulary."""
    @property
    def agrees(self) -> bool:
        """Both runs have the same likeliest token."""
    @property
    def predicts(self) -> bool:
        """The trial's likeliest token is the target."""

@final
class Probe:
    """A model without an engine, for measuring it. It keeps the GIL; Ctrl-C interrupts it."""

    def __init__(
        self, model: ModelConfig, device: Literal["cpu", "cuda"], weights: _Weights, max_length: int
    ) -> None: ...
    def run(
        self,
        tokens: Sequence[int],
        cache_formats: Sequence[CacheFormat],
        fast_math: bool = False,
    ) -> Trace:
        """Reads the tokens into a new cache."""

    def compare(self, reference: Trace, trial: Trace, targets: Sequence[int]) -> list[Comparison]:
        """The last positions of two runs, one for each target. The runs may be another probe's, if
        its output head is the same."""

    def stored(self, layer: int) -> list[float]:
        """What the last run stored, before scales: [K and V, KV heads, tokens, head_dim]."""

    def peaks(self, layer: int) -> _HeadNumbers:
        """The largest magnitudes among those."""

    def weight_kinds(self) -> str: ...

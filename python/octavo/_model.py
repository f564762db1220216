"""Start-up: from options to a running engine, with what is needed to make its requests."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from octavo import _core
from octavo._cache.formats import Fp8Cache
from octavo._cache.saturation import SaturationWatch
from octavo._checks import BadInput
from octavo._core import engine as native
from octavo._core.model import CacheFormat, Math
from octavo._generation_config import read_generation_config
from octavo._options import EngineOptions
from octavo._pace import PaceWatch
from octavo._ranks import describe_ranks, share_one_gpu
from octavo._sampling import SamplingParams
from octavo._source import Source
from octavo._speculation.drafters import Drafter, open_drafter
from octavo._speculation.watch import AcceptanceWatch
from octavo._text.tokenizer import Tokenizer

_log = logging.getLogger("octavo")


@dataclass(frozen=True)
class Model:
    engine: native.Engine
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    has_priorities: bool
    end_token_ids: frozenset[int]
    dtype: str
    cache_dtype: str
    recommended_sampling: dict[str, Any]
    max_tokens_limit: int | None
    saturation: SaturationWatch
    pace: PaceWatch
    acceptance: AcceptanceWatch

    def warn(self) -> None:
        """Logs what has gone wrong in the engine's work so far, and how its drafts have fared."""
        self.saturation.check()
        self.pace.check()
        self.acceptance.check()

    def default_sampling(self, **fallbacks: Any) -> SamplingParams:
        """generation_config.json's values, then `fallbacks`, then the usual defaults."""
        return SamplingParams(**fallbacks | self.recommended_sampling)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BadInput(f"{purpose} needs a tokenizer; leave out skip_tokenizer_init")
        return self.tokenizer

    def describe_cache(self) -> str:
        info = self.engine.info()
        pool = f"{self.cache_dtype}, {_size(info.cache_bytes)}"
        if not info.windows and not info.has_states:
            return f"{pool} for {info.token_capacity:,} tokens"
        # Tokens do not add up here: two requests take more than one of twice the length.
        count, length = info.request_capacity, min(info.token_capacity, self.max_model_len)
        notes = [f"window layers keep {window:,}" for window in info.windows]
        if info.has_states:
            notes.append("recurrent layers keep a state")
        requests = "1 request" if count == 1 else f"{count:,} requests"
        return f"{pool} for {requests} of {length:,} tokens ({'; '.join(notes)})"


def load_model(options: EngineOptions) -> Model:
    return Loader(options).load()


class Loader:
    """Every `load` gives the same model, in a new engine. No file stays open in between."""

    def __init__(self, options: EngineOptions) -> None:
        if options.kv_scales is not None and options.kv_cache_dtype == "auto":
            raise ValueError('kv_scales are for an FP8 cache; set kv_cache_dtype to "fp8"')
        self._source = source = Source(options)
        speculation = options.speculation()
        self._drafter = drafter = open_drafter(speculation, source) if speculation else None
        self._files = [source.weight_files, *([drafter.files] if drafter and drafter.files else [])]
        self._generation = read_generation_config(source.files, options)
        self._fp8_cache = fp8 = None if options.kv_cache_dtype == "auto" else Fp8Cache(source)
        aliases = {"auto": source.dtype, "fp8": "fp8_e4m3"}
        self._cache_dtype = aliases.get(options.kv_cache_dtype, options.kv_cache_dtype)
        wide = [CacheFormat(dtype=source.dtype)] * len(source.mixers)
        self._formats = fp8.formats(self._cache_dtype) if fp8 else wide
        if drafter:
            self._formats += drafter.cache_formats(self._cache_dtype)

    def load(self) -> Model:
        source, options = self._source, self._source.options
        engine = _start_engine(source, self._formats, self._drafter)
        fitting = engine.info().token_capacity if options.max_model_len == "auto" else math.inf
        model = Model(
            engine=engine,
            tokenizer=source.tokenizer,
            vocab_size=source.config.outline.vocab_size,
            max_model_len=int(min(source.max_model_len, fitting)),
            max_logprobs=options.max_logprobs,
            has_priorities=options.scheduling_policy == "priority",
            end_token_ids=self._end_token_ids(),
            dtype=source.dtype,
            cache_dtype=self._cache_dtype,
            recommended_sampling=self._generation.sampling,
            max_tokens_limit=self._generation.max_tokens_limit,
            saturation=SaturationWatch(engine, source.attention),
            pace=PaceWatch(engine, options.target_itl_ms),
            acceptance=AcceptanceWatch(engine),
        )
        _announce(model, source)
        if self._drafter:
            _log.info("speculation: %s", self._drafter.describe())
        if self._fp8_cache:
            self._fp8_cache.announce()
        for files in self._files:
            files.close()
        return model

    def check_files(self) -> None:
        """Raises if the weights could not be loaded again."""
        for files in self._files:
            files.check()

    def _end_token_ids(self) -> frozenset[int]:
        config, tokenizer = self._source.config, self._source.tokenizer
        named = [
            *config.end_token_ids,
            *self._generation.end_token_ids,
            *(tokenizer.end_token_ids if tokenizer else ()),
        ]
        return frozenset(token for token in named if 0 <= token < config.outline.vocab_size)


def _start_engine(
    source: Source, formats: list[CacheFormat], drafter: Drafter | None
) -> native.Engine:
    options = source.options
    config = native.EngineConfig(
        device=source.device,
        cache_formats=formats,
        max_model_len=source.max_model_len,
        fit_model_len=options.max_model_len == "auto",
        max_num_batched_tokens=options.max_num_batched_tokens,
        target_itl_ms=options.target_itl_ms,
        max_num_seqs=options.max_num_seqs,
        enable_chunked_prefill=options.enable_chunked_prefill,
        enable_prefix_caching=options.enable_prefix_caching,
        page_size=options.block_size,
        num_pages=options.num_gpu_blocks_override,
        kv_offloading_size=options.kv_offloading_size,
        gpu_memory_utilization=options.gpu_memory_utilization,
        attention_math=Math[options.attention_math],
        batch_invariant=options.batch_invariant,
        enforce_eager=options.enforce_eager,
        speculation=drafter.speculation() if drafter else native.Speculation(),
        tensor_parallel_size=options.tensor_parallel_size,
        ranks_share_gpu=share_one_gpu(),
    )
    model = source.spec(quantize=source.asks_for_fp8)
    if source.is_dummy:
        return native.Engine(model, config, None)
    return native.Engine(model, config, source.weights, drafter.tensors() if drafter else None)


def _announce(model: Model, source: Source) -> None:
    options, family = source.options, source.config.model_type
    info = model.engine.info()
    kind = ("random " if options.load_format == "dummy" else "") + model.engine.weight_kinds()
    _log.info(
        "model: %s (%s, %s of %s weights)", options.model, family, _size(info.weight_bytes), kind
    )
    if options.quantization == "fp8_per_tensor" and not source.has_fp8_weights:
        _log.info("FP8 weights get a scale for each row, which is finer than fp8_per_tensor asks")
    if "nvfp4" in kind:
        _log.info(
            "NVFP4 runs with activations of 16 bits or more, even if the checkpoint asks for 4"
        )
    build = "" if _core.built_with_cuda() else " (this build has no CUDA)"
    _log.info("kernels: %s on %s%s", info.kernels, info.device_name, build)
    if options.tensor_parallel_size > 1:
        _log.info("ranks: %s", describe_ranks(options.tensor_parallel_size, source.device))
    _log.info("cache: %s", model.describe_cache())
    if info.num_host_pages:
        _log.info("host tier: %s", _describe_host_tier(info, source))
    if options.max_model_len == "auto":
        _log.info("max_model_len: %d of the model's %d", model.max_model_len, source.max_model_len)
    if info.token_capacity < model.max_model_len:
        _log.info("the cache is smaller than max_model_len (%d), and caps it", model.max_model_len)
    if options.attention_math == "fast" and "fast" not in info.kernels:
        _log.info("attention is exact: fast math needs a Hopper GPU and an e4m3 cache")
    if options.kv_cache_dtype_skip_layers and options.kv_cache_dtype == "auto":
        _log.info("kv_cache_dtype_skip_layers has no effect: no layer has an FP8 cache")
    if options.trust_remote_code:
        _log.info("trust_remote_code has no effect: no model's code is ever run")


def _describe_host_tier(info: native.Info, source: Source) -> str:
    size = _size(info.host_bytes)
    evicts_early = source.device == "cpu" and source.options.num_gpu_blocks_override is None
    if evicts_early or info.num_host_pages > info.num_pages:
        return size
    return f"{size}; it copies the cache and is no larger, so it may add few hits"


def _size(count: int) -> str:
    unit, shift = ("GiB", 30) if count >= 2**30 else ("MiB", 20) if count >= 2**20 else ("KiB", 10)
    return f"{count / 2**shift:.1f} {unit}"

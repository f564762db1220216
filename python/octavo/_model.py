"""Start-up: from options to a running engine, with what is needed to make its requests."""

import logging
from dataclasses import dataclass
from typing import Any

from octavo import _core
from octavo._checkpoint.config import ModelConfig, read_config
from octavo._checkpoint.files import ModelFiles, locate
from octavo._checkpoint.key_bias import layers_with_large_key_bias
from octavo._checkpoint.weights import StoredTensor, map_weights
from octavo._checks import INT32_MAX
from octavo._core import engine as native
from octavo._device import choose_device
from octavo._options import EngineOptions
from octavo._sampling import SamplingParams, recommended_sampling
from octavo._text.tokenizer import Tokenizer

_log = logging.getLogger("octavo")


@dataclass(frozen=True)
class Model:
    engine: native.Engine
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    end_token_ids: frozenset[int]
    dtype: str
    cache_dtype: str
    recommended_sampling: dict[str, Any]

    def default_sampling(self, **fallbacks: Any) -> SamplingParams:
        """generation_config.json's values, then `fallbacks`, then the usual defaults."""
        return SamplingParams(**fallbacks | self.recommended_sampling)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer; leave out skip_tokenizer_init")
        return self.tokenizer

    def describe_cache(self) -> str:
        info = self.engine.info()
        return f"{self.cache_dtype}, {_size(info.cache_bytes)} for {info.token_capacity:,} tokens"


def load_model(options: EngineOptions) -> Model:
    """Whatever can be refused is refused before the weights are downloaded."""
    _show_log_by_default()
    device = choose_device(options.device)
    files = locate(options.model, options.revision)
    config = read_config(files, options.hf_overrides)
    max_model_len = _max_model_len(options, config)
    generation_config = files.fields("generation_config.json")
    sampling = recommended_sampling(generation_config)
    tokenizer = _load_tokenizer(options, files)
    end_ids = [
        *config.end_token_ids,
        *generation_config.token_ids("eos_token_id"),
        *(tokenizer.end_token_ids if tokenizer else ()),
    ]

    weights = None if options.load_format == "dummy" else map_weights(files)
    dtype = _choose_dtype(options, config, weights or {})
    aliases = {"auto": dtype, "fp8": "fp8_e4m3"}
    cache_dtype = aliases.get(options.kv_cache_dtype, options.kv_cache_dtype)
    is_at_risk = config.qkv_bias and cache_dtype != dtype
    spared = layers_with_large_key_bias(weights or {}, config.num_layers) if is_at_risk else []
    engine_config = native.EngineConfig(
        device=device,
        cache_dtypes=[dtype if i in spared else cache_dtype for i in range(config.num_layers)],
        max_model_len=max_model_len,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        enable_chunked_prefill=options.enable_chunked_prefill,
        enable_prefix_caching=options.enable_prefix_caching,
        page_size=options.block_size,
        num_pages=options.num_gpu_blocks_override,
        gpu_memory_utilization=options.gpu_memory_utilization,
        fast_math=options.attention_math == "fast",
    )
    model = Model(
        engine=native.Engine(_native_config(config, dtype), engine_config, weights),
        tokenizer=tokenizer,
        vocab_size=config.vocab_size,
        max_model_len=max_model_len,
        end_token_ids=frozenset(token for token in end_ids if 0 <= token < config.vocab_size),
        dtype=dtype,
        cache_dtype=cache_dtype,
        recommended_sampling=sampling,
    )
    _announce(model, options, config)
    if spared:
        _log.warning(
            "layers whose K bias is too large for FP8 keep a %s cache (%s), "
            "which leaves %.0f%% of the tokens that FP8 alone would hold",
            dtype,
            ", ".join(map(str, spared)),
            100 * config.num_layers / (config.num_layers + len(spared)),
        )
    return model


def _max_model_len(options: EngineOptions, config: ModelConfig) -> int:
    limit = min(config.rope.max_positions, INT32_MAX)
    if options.max_model_len is not None and options.max_model_len > limit:
        raise ValueError(
            f"max_model_len is {options.max_model_len}, but the model has {limit} positions; "
            "lower it, or set rope_scaling or max_position_embeddings in hf_overrides"
        )
    return options.max_model_len or limit


def _load_tokenizer(options: EngineOptions, files: ModelFiles) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    is_the_models = options.tokenizer is None or options.tokenizer == options.model
    return Tokenizer(files if is_the_models else locate(options.tokenizer or ""))


def _choose_dtype(
    options: EngineOptions, config: ModelConfig, weights: dict[str, StoredTensor]
) -> str:
    if options.dtype != "auto":
        return "float16" if options.dtype == "half" else options.dtype
    embeddings = weights.get("model.embed_tokens.weight")
    saved = config.dtype or (embeddings.dtype if embeddings else "bfloat16")
    if saved in ("bfloat16", "float16"):
        return saved
    _log.info("the checkpoint is %s: it runs as bfloat16", saved)
    return "bfloat16"


def _native_config(config: ModelConfig, dtype: str) -> native.ModelConfig:
    return native.ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_layers,
        num_heads=config.num_heads,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.norm_epsilon,
        qkv_bias=config.qkv_bias,
        qk_norm=config.qk_norm,
        tied_embeddings=config.tied_embeddings,
        windows=config.windows,
        rope_inverse_frequencies=config.rope.inverse_frequencies,
        rope_attention_factor=config.rope.attention_factor,
        dtype=dtype,
    )


def _announce(model: Model, options: EngineOptions, config: ModelConfig) -> None:
    info = model.engine.info()
    kind = f"random {model.dtype}" if options.load_format == "dummy" else model.dtype
    weights = f"{_size(info.weight_bytes)} of {kind} weights"
    _log.info("model: %s (%s, %s)", options.model, config.family, weights)
    build = "" if _core.built_with_cuda() else " (this build has no CUDA)"
    _log.info("kernels: %s on %s%s", info.kernels, info.device_name, build)
    _log.info("cache: %s", model.describe_cache())
    if info.token_capacity < model.max_model_len:
        _log.info("the cache is smaller than max_model_len (%d), and caps it", model.max_model_len)
    if options.attention_math == "fast" and "fast" not in info.kernels:
        _log.info("attention is exact: fast math needs a Hopper GPU and an e4m3 cache")
    if options.enforce_eager is False:
        _log.info("enforce_eager=False allows CUDA graphs, but this version captures none")
    if options.trust_remote_code:
        _log.info("trust_remote_code has no effect: no model's code is ever run")


def _show_log_by_default() -> None:
    """Start-up is reported on stderr, unless the program has set up logging of its own."""
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("octavo: %(message)s"))
        handler.addFilter(lambda _: not logging.getLogger().handlers)
        _log.addHandler(handler)


def _size(count: int) -> str:
    unit, shift = ("GiB", 30) if count >= 2**30 else ("MiB", 20) if count >= 2**20 else ("KiB", 10)
    return f"{count / 2**shift:.1f} {unit}"

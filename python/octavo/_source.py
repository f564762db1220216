"""A model's files, read as far as they are needed: for an engine, or for measuring the model."""

import functools
import logging
from typing import NoReturn

from octavo._checkpoint.config import read_config
from octavo._checkpoint.files import locate
from octavo._checkpoint.modules import Weights
from octavo._checkpoint.weight_files import WeightFiles
from octavo._core.model import StoredTensor
from octavo._core.spec import AttentionSpec, DeltaSpec, ModelSpec, Rounding
from octavo._device import choose_device
from octavo._log import show_log_by_default
from octavo._options import QUANTIZATIONS, EngineOptions
from octavo._ranks import prepare_ranks
from octavo._text.tokenizer import Tokenizer

_log = logging.getLogger("octavo")


class Source:
    """Whatever can be refused is refused before the weights are downloaded, on their first use."""

    def __init__(self, options: EngineOptions) -> None:
        show_log_by_default()
        self.options = options
        self.device = choose_device(options.device)
        self.files = locate(options.model, options.revision, options.download_dir)
        length = None if options.max_model_len == "auto" else options.max_model_len
        self.config = read_config(self.files, options.hf_overrides, length)
        self.max_model_len = self._max_model_len(length)
        self._check_quantization()
        prepare_ranks(options.tensor_parallel_size, self.config.outline, self.device)
        self.tokenizer = self._load_tokenizer()
        self.weight_files = WeightFiles(self.files, is_dummy=self.is_dummy)

    @property
    def is_dummy(self) -> bool:
        return self.options.load_format == "dummy"

    @property
    def weights(self) -> dict[str, StoredTensor]:
        return self.weight_files.tensors

    @functools.cached_property
    def dtype(self) -> str:
        """Of all that is neither FP8 nor packed."""
        if self.options.dtype != "auto":
            return "float16" if self.options.dtype == "half" else self.options.dtype
        embeddings = Weights(self.weights).decoder.find("embed_tokens.weight")
        saved = self.config.dtype or (embeddings.dtype if embeddings else "bfloat16")
        if saved in ("bfloat16", "float16"):
            return saved
        _log.info("the checkpoint is %s: it runs as bfloat16", saved)
        return "bfloat16"

    @functools.cached_property
    def has_fp8_weights(self) -> bool:
        """A folder that was widened and saved again may still say so in its config."""
        if self.is_dummy:
            return self.config.quantization is not None
        return any(tensor.dtype == "fp8_e4m3" for tensor in self.weights.values())

    @functools.cached_property
    def has_packed_weights(self) -> bool:
        if self.config.quantization is None or not self.config.quantization.packings:
            return False
        return self.is_dummy or any(t.dtype in ("int32", "uint8") for t in self.weights.values())

    @property
    def asks_for_fp8(self) -> bool:
        """The `quantization` option may instead name the format of packed weights."""
        asked, stored = self.options.quantization, self.config.quantization
        if asked is None:
            return False
        return "fp8" in QUANTIZATIONS[asked] or not (stored and stored.packings)

    def spec(self, *, quantize: bool = False) -> ModelSpec:
        return self.config.describe(self.described_weights(quantize=quantize))

    def described_weights(self, *, quantize: bool) -> Weights:
        """`quantize` asks for FP8 weights. What a quantised checkpoint left in 16 bits stays so."""
        stored = self.config.quantization if self.has_fp8_weights else None
        if quantize and self.has_packed_weights:
            self._refuse_quantization("leave it out")
        return Weights(
            self.weights,
            dtype=self.dtype,
            quantize=self.is_dummy if self.has_fp8_weights else quantize,
            rounding=stored.rounding if stored else Rounding.per_row,
            are_random=self.is_dummy,
            packed=self.config.quantization if self.has_packed_weights else None,
        )

    @functools.cached_property
    def stored_spec(self) -> ModelSpec:
        return self.spec()

    @functools.cached_property
    def mixers(self) -> list[AttentionSpec | DeltaSpec]:
        """Each layer's, but for the last ones if those share others' keys and values."""
        mixers = (layer.mixer for layer in self.stored_spec.layers)
        return [each for each in mixers if isinstance(each, DeltaSpec) or each.kv_layer is None]

    @functools.cached_property
    def attention(self) -> dict[int, AttentionSpec]:
        """The mixers that keep keys and values, by layer."""
        return {i: each for i, each in enumerate(self.mixers) if isinstance(each, AttentionSpec)}

    @property
    def kv_heads(self) -> list[int]:
        """For each of `mixers`. One that keeps a state has none."""
        return [each.kv_heads if isinstance(each, AttentionSpec) else 0 for each in self.mixers]

    def _max_model_len(self, asked: int | None) -> int:
        limit = self.config.max_positions
        if asked is not None and asked > limit:
            raise ValueError(
                f"max_model_len is {asked}, but the model has {limit} positions; "
                "lower it, or set rope_scaling or max_position_embeddings in hf_overrides"
            )
        return asked or limit

    def _check_quantization(self) -> None:
        asked, stored = self.options.quantization, self.config.quantization
        if asked is not None and {"fp8", stored and stored.method}.isdisjoint(QUANTIZATIONS[asked]):
            is_packed = stored and stored.packings
            self._refuse_quantization("leave it out" if is_packed else 'use "fp8", or leave it out')

    def _refuse_quantization(self, way_out: str) -> NoReturn:
        stored = self.config.quantization
        found = f"are in the {stored.method} format" if stored else "are not quantised"
        raise ValueError(
            f"quantization is {self.options.quantization!r}, but the weights of {self.files.name} "
            f"{found}; {way_out}"
        )

    def _load_tokenizer(self) -> Tokenizer | None:
        options = self.options
        if options.skip_tokenizer_init:
            return None
        name = options.model if options.tokenizer is None else options.tokenizer
        if name == options.model and options.tokenizer_revision in (None, options.revision):
            return Tokenizer(self.files)
        return Tokenizer(locate(name, options.tokenizer_revision, options.download_dir))

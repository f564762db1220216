"""Each method's drafter, from its files to what the engine takes."""

import functools

from octavo._cache.formats import Fp8Cache
from octavo._checkpoint.config import is_draft_head
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import locate
from octavo._checkpoint.modules import Weights
from octavo._checkpoint.weight_files import WeightFiles
from octavo._core.engine import Speculation
from octavo._core.model import CacheFormat, StoredTensor
from octavo._core.spec import ModelSpec
from octavo._options import EngineOptions
from octavo._source import Source
from octavo._speculation import heads
from octavo._speculation.config import SpeculativeConfig


class Drafter:
    """By itself, the method ngram, which has no model. Making one reads no weights."""

    files: WeightFiles | None = None
    """Those beside the model's."""

    def __init__(self, config: SpeculativeConfig, source: Source) -> None:
        self._config = config
        self._source = source

    def speculation(self) -> Speculation:
        config = self._config
        return Speculation(
            max_drafts=config.max_drafts,
            is_fixed=not config.is_adaptive,
            drafter=self._spec(),
            lookup_min=config.lookup[0],
            lookup_max=config.lookup[1],
        )

    def tensors(self) -> dict[str, StoredTensor]:
        return {}

    def cache_formats(self, dtype: str) -> list[CacheFormat]:
        """`dtype` is that of the model's cache."""
        return []

    def describe(self) -> str:
        config = self._config
        count = ("up to " if config.is_adaptive else "") + str(config.max_drafts)
        return f"{config.method}, {count} drafts a step" + (
            f" from {config.model}" if config.model else ""
        )

    def _spec(self) -> ModelSpec | None:
        return None

    def _check_fit(self, outline: ModelSpec) -> None:
        try:
            outline.validate_drafter(self._source.config.outline)
            outline.validate_ranks(self._source.options.tensor_parallel_size)
        except ValueError as error:
            cause = str(error).removeprefix("model: ")
            raise ValueError(f"{self._config.model} cannot draft for this model: {cause}") from None


class _DraftModel(Drafter):
    def __init__(self, config: SpeculativeConfig, source: Source) -> None:
        super().__init__(config, source)
        options = EngineOptions(
            config.model,
            revision=config.revision,
            download_dir=source.options.download_dir,
            device=source.options.device,
            quantization=config.quantization,
            load_format=source.options.load_format,
            skip_tokenizer_init=True,
        )
        self._own = Source(options)
        self.files = self._own.weight_files
        self._check_fit(self._own.config.outline)
        options.dtype = source.dtype  # Only now, since that may take the weights.

    def tensors(self) -> dict[str, StoredTensor]:
        return self._own.weights

    def cache_formats(self, dtype: str) -> list[CacheFormat]:
        if dtype == self._source.dtype:
            return [CacheFormat(dtype=dtype)] * len(self._own.mixers)
        return Fp8Cache(self._own).formats(dtype)

    def _spec(self) -> ModelSpec:
        return self._own.spec(quantize=self._own.asks_for_fp8)


class _Head(Drafter):
    def cache_formats(self, dtype: str) -> list[CacheFormat]:
        """No scales are known for its one layer."""
        return [CacheFormat(dtype=self._source.dtype)]


class _Mtp(_Head):
    def __init__(self, config: SpeculativeConfig, source: Source) -> None:
        super().__init__(config, source)
        heads.mtp(source.config, Weights())

    def tensors(self) -> dict[str, StoredTensor]:
        return self._source.weights

    def _spec(self) -> ModelSpec:
        source = self._source
        head = heads.head_in_fp8(source.stored_spec) if self._config.quantization else None
        weights = source.described_weights(quantize=source.asks_for_fp8)
        return heads.mtp(source.config, weights, head)


class _Eagle3(_Head):
    def __init__(self, config: SpeculativeConfig, source: Source) -> None:
        super().__init__(config, source)
        files = locate(config.model, config.revision, source.options.download_dir)
        self.files = self._own = WeightFiles(files, is_dummy=source.is_dummy)
        stored = Fields.read(files.require("config.json"))
        self._describe = functools.partial(heads.eagle3, stored, source.config.outline)
        self._check_fit(self._describe(Weights()))

    def tensors(self) -> dict[str, StoredTensor]:
        return {f"{heads.EAGLE3_ROOT}.{name}": each for name, each in self._own.tensors.items()}

    def _spec(self) -> ModelSpec:
        return self._describe(Weights(self.tensors(), dtype=self._source.dtype))


def _names_a_head(config: SpeculativeConfig, source: Source) -> bool:
    files = locate(config.model, config.revision, source.options.download_dir)
    return is_draft_head(files.fields("config.json"))


def open_drafter(config: SpeculativeConfig, source: Source) -> Drafter:
    kinds = {"ngram": Drafter, "draft_model": _DraftModel, "mtp": _Mtp, "eagle3": _Eagle3}
    if config.method == "draft_model" and _names_a_head(config, source):
        if "method" in config.given:
            raise ValueError(f"{config.model} is a draft head; use the method eagle3")
        config = SpeculativeConfig.read({**config.given, "method": "eagle3"})
    config.announce_ignored()
    return kinds[config.method](config, source)

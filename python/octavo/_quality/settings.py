"""The ways of running a model that are compared."""

import copy
import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from octavo._cache.formats import Fp8Cache
from octavo._core.model import CacheFormat, Math, Probe, Trace
from octavo._quality.serve_flags import serve_flags
from octavo._source import Source

_log = logging.getLogger("octavo")

_Row = TypeVar("_Row")


class _Change(NamedTuple):
    cache_dtype: str | None
    quantize: bool = False
    fast_math: bool = False


REFERENCE = "16-bit"
_CHANGES = {
    "e4m3-cache": _Change("fp8_e4m3"),
    "e5m2-cache": _Change("fp8_e5m2"),
    "fp8-weights": _Change(None, quantize=True),
    "fp8-both": _Change("fp8_e4m3", quantize=True),
    "fast-math": _Change("fp8_e4m3", fast_math=True),
}
NAMES = tuple(_CHANGES)
BY_ECONOMY = ("fp8-both", "fast-math", "e4m3-cache", "e5m2-cache", "fp8-weights")
"""The most economical first. A server's cache usually takes more memory than its weights."""
_DEFAULT_SCALES = "default-scales"


def with_default_scales(name: str) -> str:
    """The name of a setting's second run, which does without the scales file."""
    return f"{name}/{_DEFAULT_SCALES}"


def split_by_scales(rows: Mapping[str, _Row]) -> tuple[dict[str, _Row], dict[str, _Row]]:
    """The runs that were asked for, and the second runs. Both go by the setting's own name."""
    second = {with_default_scales(name): name for name in NAMES}
    return (
        {name: row for name, row in rows.items() if name not in second},
        {second[name]: row for name, row in rows.items() if name in second},
    )


@dataclass(frozen=True)
class Setting:
    probe: Probe
    formats: list[CacheFormat]
    fast_math: bool = False
    flags: list[str] = dataclasses.field(default_factory=list)
    """What makes `octavo serve` run this way."""

    def run(self, tokens: Sequence[int]) -> Trace:
        return self.probe.run(tokens, self.formats, Math.fast if self.fast_math else Math.exact)


class Settings:
    """The reference, and each of `names` that this model and device allow.

    Given a scales file, each setting with an FP8 cache also runs with the default scales.
    """

    def __init__(self, source: Source, names: Collection[str], length: int) -> None:
        def load(*, quantize: bool) -> Probe:
            return Probe(source.spec(quantize=quantize), source.device, source.weights, length)

        self.cache = Fp8Cache(source)
        self.cache.announce()
        stored, quantized = load(quantize=False), None
        wide = self.cache.formats(source.dtype, only=())
        self.reference = Setting(stored, wide)
        self.trials: dict[str, Setting] = {}
        self.left_out: dict[str, str] = {}
        """Why, by name."""
        self.default_cache = self._default_cache(source) if source.options.kv_scales else None
        for name in (name for name in NAMES if name in names):
            cache_dtype, quantize, fast_math = change = _CHANGES[name]
            if quantize and source.has_packed_weights:
                self.left_out[name] = "the checkpoint's weights are packed in every run"
                continue
            if quantize and source.has_fp8_weights:
                self.left_out[name] = "the checkpoint's weights are FP8 in every run"
                continue
            if quantize and quantized is None:
                quantized = load(quantize=True)
                _log.info("FP8 weights run as: %s", quantized.weight_kinds())
            probe = quantized if quantize and quantized else stored
            formats = self.cache.formats(cache_dtype) if cache_dtype else wide
            setting = Setting(probe, formats, fast_math, serve_flags(source.options, *change))
            if fast_math and "fast" not in setting.run([0]).kernels:
                self.left_out[name] = "it needs a Hopper GPU"
                continue
            self.trials[name] = setting
            if cache_dtype and self.default_cache:
                flags = serve_flags(dataclasses.replace(source.options, kv_scales=None), *change)
                self.trials[with_default_scales(name)] = Setting(
                    probe, self.default_cache.formats(cache_dtype), fast_math, flags
                )
        if self.default_cache and not any(with_default_scales(n) in self.trials for n in NAMES):
            self.default_cache = None
            self.left_out[_DEFAULT_SCALES] = "no setting with an FP8 cache ran"

    def one_layer(self, layer: int) -> Setting:
        """The reference, but for an e4m3 cache in `layer`."""
        return Setting(self.reference.probe, self.cache.formats("fp8_e4m3", only=[layer]))

    def _default_cache(self, source: Source) -> Fp8Cache | None:
        """The cache without the file, unless the file stands in for a checkpoint's bad scales."""
        plain = copy.copy(source)
        plain.options = dataclasses.replace(
            source.options, kv_scales=None, kv_cache_dtype_skip_layers=self.cache.wide_layers
        )
        try:
            cache = Fp8Cache(plain)
        except ValueError as error:
            self.left_out[_DEFAULT_SCALES] = str(error)
            return None
        _log.info("default KV scales: %s", cache.origin_of_scales)
        return cache

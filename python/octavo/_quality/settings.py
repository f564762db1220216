"""The ways of running a model that are compared."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from octavo._cache.formats import Fp8Cache
from octavo._core.model import CacheFormat, Math, Probe, Trace
from octavo._source import Source

_log = logging.getLogger("octavo")

REFERENCE = "16-bit"
# What each changes: the cache's format, whether the weights are FP8, and whether math is fast.
_CHANGES = {
    "e4m3-cache": ("fp8_e4m3", False, False),
    "e5m2-cache": ("fp8_e5m2", False, False),
    "fp8-weights": (None, True, False),
    "fp8-both": ("fp8_e4m3", True, False),
    "fast-math": ("fp8_e4m3", False, True),
}
NAMES = tuple(_CHANGES)


@dataclass(frozen=True)
class Setting:
    probe: Probe
    formats: list[CacheFormat]
    fast_math: bool = False

    def run(self, tokens: Sequence[int]) -> Trace:
        return self.probe.run(tokens, self.formats, Math.fast if self.fast_math else Math.exact)


class Settings:
    """The reference, and each of `names` that this model and device allow."""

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
        for name in (name for name in NAMES if name in names):
            cache_dtype, quantize, fast_math = _CHANGES[name]
            if quantize and source.has_packed_weights:
                self.left_out[name] = "the checkpoint's weights are packed in every run"
                continue
            if quantize and source.has_fp8_weights:
                self.left_out[name] = "the checkpoint's weights are FP8 in every run"
                continue
            if quantize and quantized is None:
                quantized = load(quantize=True)
                _log.info("FP8 weights run as: %s", quantized.weight_kinds())
            formats = self.cache.formats(cache_dtype) if cache_dtype else wide
            setting = Setting(quantized if quantize and quantized else stored, formats, fast_math)
            if fast_math and "fast" not in setting.run([0]).kernels:
                self.left_out[name] = "it needs a Hopper GPU"
                continue
            self.trials[name] = setting

    def one_layer(self, layer: int) -> Setting:
        """The reference, but for an e4m3 cache in `layer`."""
        return Setting(self.reference.probe, self.cache.formats("fp8_e4m3", only=[layer]))

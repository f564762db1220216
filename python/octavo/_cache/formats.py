"""Each layer's cache format: FP8 with its scales, or 16 bits where FP8 would do harm."""

import logging
from collections.abc import Collection

from octavo._cache import scales
from octavo._cache.keys import have_large_bias
from octavo._core.model import CacheFormat
from octavo._source import Source

_log = logging.getLogger("octavo")


class Fp8Cache:
    """What an FP8 cache of either format needs to know of a model."""

    def __init__(self, source: Source) -> None:
        self.layers = list(source.attention)
        """Those that keep keys and values."""
        self._skipped = _skipped_layers(source)
        self._scales, self.origin_of_scales = _choose_scales(source)
        self._wide = source.dtype
        windows = (mixer.window for mixer in source.attention.values())
        self._has_windows = any(0 < window < source.max_model_len for window in windows)
        unskipped = (layer for layer in self.layers if layer not in self._skipped)
        self._biased = [layer for layer in unskipped if have_large_bias(source, layer)]

    @property
    def wide_layers(self) -> list[int]:
        """Those that keep a 16-bit cache."""
        return sorted({*self._skipped, *self._biased})

    def formats(self, dtype: str, only: Collection[int] | None = None) -> list[CacheFormat]:
        """`only` names the layers that get FP8, in place of all that should."""
        narrow = set(self.layers) - set(self.wide_layers) if only is None else only
        return [
            CacheFormat(dtype=dtype, k_scales=own.k, v_scales=own.v, mixes_keys=own.mixes_keys)
            if layer in narrow
            else CacheFormat(dtype=self._wide)
            for layer, own in enumerate(self._scales)
        ]

    def announce(self) -> None:
        _log.info("KV scales: %s", self.origin_of_scales)
        share = len(self.layers) / (len(self.layers) + len(self.wide_layers))
        caveat = ", in requests that outgrow no window" if self._has_windows else ""
        for level, which, layers in (
            (logging.INFO, "skipped layers", self._skipped),
            (logging.WARNING, "layers whose K bias is too large for FP8", self._biased),
        ):
            if layers:
                _log.log(
                    level,
                    "%s keep a %s cache (%s), "
                    "which leaves %.0f%% of the tokens that FP8 alone would hold%s",
                    *(which, self._wide, ", ".join(map(str, layers)), 100 * share, caveat),
                )


def _choose_scales(source: Source) -> tuple[list[scales.LayerScales], str]:
    heads = source.kv_heads
    if (path := source.options.kv_scales) is not None:
        read, model = scales.from_file(path, heads)
        return read, f"from {path}" + (f", calibrated on {model}" if model else "")
    if source.is_dummy:
        ones = [scales.LayerScales([1.0] * n, [1.0] * n, mixes_keys=True) for n in heads]
        return ones, "1, for random weights"
    if stored := scales.from_checkpoint(source.weights, heads):
        return stored, "from the checkpoint"
    return scales.from_bounds(source), "from the weights' bounds, which no text can exceed"


def _skipped_layers(source: Source) -> list[int]:
    attention, count = source.attention, len(source.mixers)
    skipped: set[int] = set()
    for entry in source.options.kv_cache_dtype_skip_layers or ():
        if isinstance(entry, str):
            slides = entry == "sliding_window"
            layers = [i for i, mixer in attention.items() if bool(mixer.window) == slides]
            if not layers:
                _log.warning("kv_cache_dtype_skip_layers: this model has no %s layer", entry)
            skipped.update(layers)
        elif entry < count:
            skipped.update({entry} & attention.keys())
        else:
            raise ValueError(
                f"kv_cache_dtype_skip_layers names layer {entry}, "
                f"but the model's layers with a cache run from 0 to {count - 1}"
            )
    return sorted(skipped)

"""The flags that make `octavo serve` run a model as it was measured."""

import json
import os

from octavo._options import EngineOptions


def serve_flags(
    options: EngineOptions, cache_dtype: str | None, quantize: bool, fast_math: bool
) -> list[str]:
    """The device is left out, since one may measure on a CPU and serve on a GPU."""
    flags = []
    if options.tokenizer:
        flags += ["--tokenizer", os.fspath(options.tokenizer)]
    if options.revision:
        flags += ["--revision", options.revision]
    if options.tokenizer_revision:
        flags += ["--tokenizer-revision", options.tokenizer_revision]
    if options.download_dir:
        flags += ["--download-dir", os.fspath(options.download_dir)]
    if options.dtype != "auto":
        flags += ["--dtype", options.dtype]
    if options.hf_overrides:
        flags += ["--hf-overrides", json.dumps(options.hf_overrides)]
    if options.max_model_len:  # With LongRoPE, it changes the model at every position.
        flags += ["--max-model-len", str(options.max_model_len)]
    if quantize:
        flags += ["--quantization", "fp8"]
    if cache_dtype:
        flags += ["--kv-cache-dtype", cache_dtype]
        if options.kv_scales:
            flags += ["--kv-scales", os.fspath(options.kv_scales)]
        if layers := options.kv_cache_dtype_skip_layers:
            flags += ["--kv-cache-dtype-skip-layers", *map(str, layers)]
    if fast_math:
        flags += ["--attention-math", "fast"]
    return flags

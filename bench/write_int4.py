"""Writes a checkpoint again as compressed-tensors' W4A16, by rounding to the nearest code."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from octavo._checkpoint.files import locate
from octavo._checkpoint.weights import open_weights


def pack(module: str, values: np.ndarray, group_size: int) -> dict[str, np.ndarray]:
    groups = values.reshape(len(values), -1, group_size)
    scales = (np.abs(groups).max(2) / 7.5).clip(min=1e-6).astype(np.float16)
    codes = (np.rint(groups / scales[..., None]).clip(-8, 7) + 8).astype(np.uint8)
    words = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(len(values), -1).view(np.int32)
    return {f"{module}.weight_packed": words, f"{module}.weight_scale": scales}


def write_int4(model: str, folder: Path, group_size: int, pack_head: bool) -> None:
    """What is not packed becomes FP16. A tied head that is packed becomes a matrix of its own."""
    files, tensors = locate(model), {}
    stored = open_weights(files)
    head = "lm_head.weight" if "lm_head.weight" in stored else "model.embed_tokens.weight"
    for name, tensor in stored.items():
        values = np.array(tensor.floats(), np.float32).reshape(tensor.shape)
        if name == head and pack_head:
            tensors |= pack("lm_head", values, group_size)
        if name.endswith("_proj.weight"):
            tensors |= pack(name.removesuffix(".weight"), values, group_size)
        elif name != "lm_head.weight" or not pack_head:
            tensors[name] = values.astype(np.float16)
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group_size}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [] if pack_head else ["lm_head"],
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(files.require("tokenizer.json"), folder / "tokenizer.json")
    config = {**files.fields("config.json").values, "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))

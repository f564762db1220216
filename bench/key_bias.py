"""Writes a trained Llama again as a Qwen2 whose keys have large biases, for `octavo eval`.

A bias in a channel that does not turn adds the same to all of a query's scores, so the model keeps
its skill. Qwen2 has its large biases in the channels that turn most slowly; here the two slowest
pairs are made to stand still.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = torch.tensor([200.0, -600, 600, -200])
LARGE_LAYERS = (0, 1, 8)
# For every other layer: as much as it can have and still get an FP8 cache.
MODERATE = torch.tensor([11.9, -11.9, 11.9, -11.9])


def with_still_channels(config, head_dim):
    """The llama3 rule divides the frequencies of long waves by `factor`, and leaves the others."""
    third_slowest = config["rope_theta"] ** (-(head_dim - 6) / head_dim)
    scaling = {
        "rope_type": "llama3",
        "factor": 1e9,
        "low_freq_factor": 0.9,
        "high_freq_factor": 0.99,
        "original_max_position_embeddings": math.ceil(math.tau / third_slowest),
    }
    return config | {"architectures": ["Qwen2ForCausalLM"], "rope_scaling": scaling}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    channels = [head_dim // 2 - 2, head_dim // 2 - 1, head_dim - 2, head_dim - 1]

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for layer in range(config["num_hidden_layers"]):
        root = f"model.layers.{layer}.self_attn"
        for name in ("q_proj", "k_proj", "v_proj"):
            tensors[f"{root}.{name}.bias"] = torch.zeros(len(tensors[f"{root}.{name}.weight"]))
        by_head = tensors[f"{root}.k_proj.bias"].view(-1, head_dim)
        by_head[:, channels] = LARGE if layer in LARGE_LAYERS else MODERATE

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(with_still_channels(config, head_dim)))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)


if __name__ == "__main__":
    main()

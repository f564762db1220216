"""How long an FP8 checkpoint takes to load from a warm disk, and how much host memory that needs.

It writes random weights of a Llama's, Qwen3's or Qwen3-MoE's shape to a temporary folder (see
TMPDIR): 9.1 GB for Llama-3-8B's, and 31 GB for Qwen3-30B-A3B's. They have block scales if the
shape's config says so, and are in AutoFP8's format if it names none.
"""

import argparse
import json
import math
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import octavo

SHARDS = 16
AUTO_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
RANDOM = np.random.default_rng(0)


def bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


# A tensor is its type, its shape, and the elements that repeat to fill it.
CODES = RANDOM.integers(0x50, 0x78, 1 << 24, np.uint8) | RANDOM.choice(np.uint8([0, 0x80]), 1 << 24)
TABLE = bfloat16(RANDOM.normal(0, 0.02, 1 << 22))
ONES = bfloat16(np.ones(1 << 14))
SCALES = np.full(1 << 14, 2e-4, np.float32)


def fp8_matrix(shape, scheme):
    codes = {"weight": ("F8_E4M3", shape, CODES)}
    if "weight_block_size" in scheme:
        return codes | {"weight_scale_inv": ("F32", [-(-size // 128) for size in shape], SCALES)}
    return codes | {"weight_scale": ("F32", [], SCALES), "input_scale": ("F32", [], 250 * SCALES)}


def layer_of(config):
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    q, kv = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config["model_type"].startswith("qwen3"):
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    tensors = {f"{name}.weight": ("BF16", [width], ONES) for name, width in norms.items()}

    if experts := config.get("num_experts"):
        tensors["mlp.gate.weight"] = ("BF16", [experts, hidden], TABLE)
        mlps = {f"mlp.experts.{i}": config["moe_intermediate_size"] for i in range(experts)}
    else:
        mlps = {"mlp": config["intermediate_size"]}
    matrices = {
        "self_attn.q_proj": [q, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, q],
    }
    for mlp, channels in mlps.items():
        matrices[f"{mlp}.gate_proj"] = matrices[f"{mlp}.up_proj"] = [channels, hidden]
        matrices[f"{mlp}.down_proj"] = [hidden, channels]
    for name, shape in matrices.items():
        for leaf, tensor in fp8_matrix(shape, config["quantization_config"]).items():
            tensors[f"{name}.{leaf}"] = tensor
    return tensors


def tensors_of(config):
    hidden, layer = config["hidden_size"], layer_of(config)
    table = ("BF16", [config["vocab_size"], hidden], TABLE)
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors | {"model.norm.weight": ("BF16", [hidden], ONES)}


def write_shard(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape, pattern) in tensors.items():
        begin, end = end, end + math.prod(shape) * pattern.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, shape, pattern in tensors.values():
            for left in range(math.prod(shape), 0, -len(pattern)):
                file.write(pattern[:left].data)


def write_checkpoint(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = sorted(tensors_of(config).items(), key=lambda item: item[1][1])
    shards = {f"model-{i}.safetensors": dict(tensors[i::SHARDS]) for i in range(SHARDS)}
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, (folder / file for file in shards), shards.values()))
    gigabytes = sum((folder / file).stat().st_size for file in shards) / 1e9
    print(f"wrote {len(tensors):,} tensors, {gigabytes:.1f} GB", flush=True)


def measure(folder, cache):
    start = time.perf_counter()
    llm = octavo.LLM(
        folder,
        quantization="fp8",
        kv_cache_dtype=cache,
        skip_tokenizer_init=True,
        max_model_len=8192,
        num_gpu_blocks_override=1024,
    )
    seconds = time.perf_counter() - start
    params = octavo.SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": list(range(100))}, params, use_tqdm=False)
    assert math.isfinite(output.outputs[0].cumulative_logprob)
    gigabytes = llm._model.engine.info().weight_bytes / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"kv_cache_dtype {cache}: {gigabytes:.2f} GB of weights in {seconds:.1f} s; "
        f"the process has held at most {peak:.2f} GB of host memory",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["fp8", "auto", "fp8_e5m2"])
    args = parser.parse_args()
    config = {"quantization_config": AUTO_FP8} | json.loads(
        (args.shape / "config.json").read_text()
    )
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config)
        for cache in args.kv_cache_dtype:
            measure(Path(folder), cache)


if __name__ == "__main__":
    main()

"""How long an AutoFP8 checkpoint takes to load from a warm disk, and how large its weights are.

It writes random weights of a given shape to a temporary folder: 9.1 GB for Llama-3-8B's.
"""

import argparse
import json
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import octavo

SHARDS = 8
RANDOM = np.random.default_rng(0)


def bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


# A tensor is its type, its shape, and the elements that repeat to fill it.
CODES = RANDOM.integers(0x50, 0x78, 1 << 24, np.uint8) | RANDOM.choice(np.uint8([0, 0x80]), 1 << 24)
TABLE = bfloat16(RANDOM.normal(0, 0.02, 1 << 22))


def tensors_of(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    matrices = {
        "self_attn.q_proj": [q, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, q],
        "mlp.gate_proj": [mlp, hidden],
        "mlp.up_proj": [mlp, hidden],
        "mlp.down_proj": [hidden, mlp],
    }
    table = ("BF16", [config["vocab_size"], hidden], TABLE)
    norm = ("BF16", [hidden], bfloat16(np.ones(hidden)))
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for root in (f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{root}.{name}.weight"] = norm
        for name, shape in matrices.items():
            tensors[f"{root}.{name}.weight"] = ("F8_E4M3", shape, CODES)
            tensors[f"{root}.{name}.weight_scale"] = ("F32", [], np.float32([2e-4]))
            tensors[f"{root}.{name}.input_scale"] = ("F32", [], np.float32([0.05]))
    return tensors | {"model.norm.weight": norm}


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
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    tensors = sorted(tensors_of(config).items(), key=lambda item: item[1][1])
    shards = {f"model-{i}.safetensors": dict(tensors[i::SHARDS]) for i in range(SHARDS)}
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, (folder / file for file in shards), shards.values()))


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
    print(f"kv_cache_dtype {cache}: {gigabytes:.2f} GB of weights in {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a Llama's config.json")
    config = json.loads((parser.parse_args().shape / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config)
        for cache in ("fp8", "auto", "fp8_e5m2"):
            measure(Path(folder), cache)


if __name__ == "__main__":
    main()

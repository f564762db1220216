"""Times one rank's share of Llama 3.1 70B on one GPU, and calculates what several GPUs would do.

A rank is run as a model of its own, with its share of the heads and channels, random FP8 weights
and an FP8 cache. Steps are timed at two depths, and extended along that line to 80 layers.
"""

import argparse
import contextlib
import logging
import random
import time
from pathlib import Path
from typing import NamedTuple

from octavo._core import engine as native
from octavo._model import load_model
from octavo._options import EngineOptions

SHAPE = Path(__file__).parent / "shapes" / "llama-3.1-8b"  # The rest of its config is the same.
HIDDEN, CHANNELS, HEADS, KV_HEADS, LAYERS = 8192, 28672, 64, 8, 80
CONTEXT, CHUNK, DECODES = 1024, 2048, 32
TOKENS = {"1 decode": 1, "64 decodes": 64, "2,048 of prompts": CHUNK}


class Link(NamedTuple):
    """Assumed, not measured."""

    bytes_per_second: float
    """In each direction."""
    seconds_per_sum: float


LINKS = {"NVLink": Link(360e9, 15e-6), "PCIe": Link(25e9, 30e-6)}


def sum_seconds(link, ranks, tokens):
    """A step's all-reduces, as rings: two a layer, and one for the embeddings."""
    if ranks == 1:
        return 0
    sent = 2 * (ranks - 1) / ranks * tokens * HIDDEN * 2
    return (2 * LAYERS + 1) * (link.seconds_per_sum + sent / link.bytes_per_second)


def time_steps(engine, prompts, max_tokens):
    """The seconds a step of the prompts, and then of the decodes."""
    requests = [
        native.Request(id=i, prompt=prompt, seed=i, temperature=0, max_tokens=max_tokens)
        for i, prompt in enumerate(prompts)
    ]
    first_step, start = engine.stats().steps, time.perf_counter()
    engine.add(requests)
    begun, marks = set(), []
    while len(marks) < DECODES:
        begun.update(event.id for event in engine.poll(60))
        if len(begun) == len(prompts):
            marks.append((engine.stats().steps, time.perf_counter()))
    engine.abort(range(len(prompts)))
    while begun:
        begun -= {event.id for event in engine.poll(60) if event.finish_reason}
    (steps, now), (last_steps, last) = marks[0], marks[-1]
    return (now - start) / (steps - first_step), (last - now) / (last_steps - steps)


def measure(ranks, layers, device):
    """The seconds a step, for each of TOKENS."""
    share = {
        "hidden_size": HIDDEN,
        "intermediate_size": CHANNELS // ranks,
        "num_attention_heads": HEADS // ranks,
        "num_key_value_heads": KV_HEADS // ranks,
        "num_hidden_layers": layers,
    }
    options = EngineOptions(
        SHAPE,
        device=device,
        hf_overrides=share,
        load_format="dummy",
        skip_tokenizer_init=True,
        quantization="fp8",
        kv_cache_dtype="fp8",
        enable_prefix_caching=False,
        max_model_len=2 * CHUNK,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=64,
        num_gpu_blocks_override=8192,
    )
    prompt = random.Random(0).choices(range(1000), k=CHUNK)
    with contextlib.closing(load_model(options).engine) as engine:
        time_steps(engine, [prompt], 1000)  # to warm up
        _, one = time_steps(engine, [prompt[:CONTEXT]], 1000)
        chunk, many = time_steps(engine, [prompt[i : i + CONTEXT] for i in range(64)], 1000)
    return one, many, chunk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8], choices=[1, 2, 4, 8])
    parser.add_argument("--layers", type=int, nargs=2, default=[2, 10], help="the two depths")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    logging.getLogger("octavo").setLevel(logging.WARNING)

    few, more = args.layers
    print(f"ms a step\n| step | ranks | {few} layers | {more} | {LAYERS} | {' | '.join(LINKS)} |")
    for ranks in args.sizes:
        shallow, deep = (measure(ranks, layers, args.device) for layers in args.layers)
        for (name, tokens), low, high in zip(TOKENS.items(), shallow, deep, strict=True):
            whole = low + (high - low) / (more - few) * (LAYERS - few)
            linked = [whole + sum_seconds(link, ranks, tokens) for link in LINKS.values()]
            cells = " | ".join(f"{1e3 * seconds:.2f}" for seconds in (low, high, whole, *linked))
            print(f"| {name} | {ranks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

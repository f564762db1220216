"""Generation speed on the CPU in Octavo and in transformers, and Octavo's resident memory.

Each contender runs in a process of its own, one after another, on the same token ids. Timings are
medians and include the prefill. The status is 1 if a target is missed.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

FORMAT_VERSION = 1
BATCHES = (1, 16)
SPEED_TARGET = 2.0
MEMORY_ALLOWANCE = 500e6
PAGE_SIZE = 16
TOPICS = ("printing", "sailing", "bread", "chess")
READERS = ("a child", "a student", "an engineer", "a historian")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[list[int]]
    """Of equal length, so that transformers computes no padding."""
    new_tokens: int
    repeats: int


def speeds(job: Job, generate: Callable[[list[list[int]], int], int]) -> dict[int, float]:
    """Tokens a second by batch size. `generate` returns how many tokens it made."""
    result = {}
    for batch in BATCHES:
        prompts = job.prompts[:batch]
        generate(prompts, 4)
        seconds = []
        for _ in range(job.repeats):
            start = time.perf_counter()
            made = generate(prompts, job.new_tokens)
            seconds.append(time.perf_counter() - start)
            if made != batch * job.new_tokens:
                raise RuntimeError(f"{made} tokens were made, not {batch * job.new_tokens}")
        result[batch] = batch * job.new_tokens / statistics.median(seconds)
    return result


def run_octavo(job: Job, kv_cache_dtype: str) -> dict[str, Any]:
    from octavo import LLM, SamplingParams

    # Prefix caching would spare the repeats their prefill. The pool keeps its default size.
    llm = LLM(
        job.model,
        device="cpu",
        kv_cache_dtype=kv_cache_dtype,
        block_size=PAGE_SIZE,
        enable_prefix_caching=False,
    )

    def generate(prompts: list[list[int]], new_tokens: int) -> int:
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    measured = speeds(job, generate)
    if "torch" in sys.modules:
        raise RuntimeError("torch was imported, and would count as Octavo's memory")
    info = llm._model.engine.info()
    pages_in_use = max(BATCHES) * math.ceil((len(job.prompts[0]) + job.new_tokens) / PAGE_SIZE)
    return {
        "speeds": measured,
        "kernels": f"{info.kernels} on {info.device_name}",
        "peak_resident_bytes": peak_resident_bytes(),
        "weight_bytes": info.weight_bytes,
        "cache_in_use_bytes": pages_in_use * info.cache_bytes // info.num_pages,
    }


def run_transformers(job: Job, dtype: str) -> dict[str, Any]:
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], new_tokens: int) -> int:
        inputs = torch.tensor(prompts)
        with torch.inference_mode():
            outputs = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                do_sample=False,
                max_new_tokens=new_tokens,
            )
        return int(outputs.numel() - inputs.numel())

    return {
        "speeds": speeds(job, generate),
        "versions": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "threads": torch.get_num_threads(),
    }


def make_prompts(model: str, length: int) -> list[list[int]]:
    from octavo._checkpoint.files import locate
    from octavo._text.tokenizer import Tokenizer

    texts = [
        f"For {reader}, a short history of {topic}. " for reader in READERS for topic in TOPICS
    ]
    return [ids[:length] for ids in Tokenizer(locate(model)).encode([t * length for t in texts])]


def peak_resident_bytes() -> int:
    """Unlike getrusage's figure, this one is not inherited from the parent process."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].split()[0])


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(ours: dict[str, Any], theirs: dict[str, dict[str, Any]]) -> bool:
    """Prints the tables, and says whether every target is met."""
    peer = theirs["float32"]
    print(f"{ours['kernels']}, {len(os.sched_getaffinity(0))} cores")
    print(f"{peer['versions']}, {peer['threads']} threads\n")
    print("| prompts | Octavo, tokens/s | transformers FP32 | transformers BF16 | ratio |")
    print("|---|---|---|---|---|")
    ratios = []
    for batch in BATCHES:
        own, *peers = (result["speeds"][batch] for result in (ours, *theirs.values()))
        ratios.append(own / max(peers))
        print(f"| {batch} | {own:.1f} | {peers[0]:.1f} | {peers[1]:.1f} | {ratios[-1]:.2f} |")

    peak, weights, cache = (ours[f"{k}_bytes"] for k in ("peak_resident", "weight", "cache_in_use"))
    limit = weights + cache + MEMORY_ALLOWANCE
    is_fast, is_small = min(ratios) >= SPEED_TARGET, peak <= limit
    print(f"\nspeed: {'met' if is_fast else 'MISSED'}; the target is a ratio of {SPEED_TARGET:g}")
    print(
        f"memory: {'met' if is_small else 'MISSED'}; peak resident {peak / 1e6:.0f} MB, against "
        f"{weights / 1e6:.0f} (weights) + {cache / 1e6:.0f} (cache in use) + "
        f"{MEMORY_ALLOWANCE / 1e6:.0f} = {limit / 1e6:.0f} MB"
    )
    return bool(is_fast and is_small)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv-cache-dtype", default="fp8")
    parser.add_argument("--json", type=Path, metavar="OUT")
    args = parser.parse_args()

    job = Job(args.model, make_prompts(args.model, args.input_len), args.output_len, args.repeats)
    ours = in_own_process(run_octavo, job, args.kv_cache_dtype)
    theirs = {
        type_: in_own_process(run_transformers, job, type_) for type_ in ("float32", "bfloat16")
    }
    print(f"{args.model}: {args.input_len} tokens in, {args.output_len} out, greedy")
    is_met = report(ours, theirs)
    if args.json:
        results = {"settings": vars(args), "octavo": ours, "transformers": theirs}
        text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2, default=str)
        args.json.write_text(text + "\n")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())

"""Offline throughput of vLLM or Octavo, driven through the API that they share.

    python bench/compare_vllm.py vllm vllm.json --model bench/shapes/llama-3.1-8b \\
        --quantization fp8 1x200x200 64x2000x200 128x200x200+16384

Run it once for each engine, on the same card. A workload is prompts x input tokens x output tokens.
`+N` puts N more tokens, the same for all and already cached, before each prompt. Weights are
random, the cache is FP8, and prefill is included.
"""

import argparse
import importlib
import json
import random
import re
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

FORMAT_VERSION = 1
WARM_UP_TOKENS = 8
VOCABULARY = range(1000, 30000)


class Workload(NamedTuple):
    name: str
    prompts: int
    input_len: int
    output_len: int
    prefix_len: int


class Contender:
    """One engine, and the seeded prompts that it is given."""

    def __init__(self, engine: ModuleType, options: dict[str, Any], temperature: float) -> None:
        self._engine = engine
        self._llm = engine.LLM(**options)
        self._step_tokens: int = options["max_num_batched_tokens"]
        self._temperature = temperature
        self._generator = random.Random(1)

    def tokens_per_second(self, work: Workload) -> float:
        prefix = self._tokens(work.prefix_len)
        # Two steps of the workload come first, so that nothing is compiled while the clock runs.
        few = min(work.prompts, self._step_tokens // work.input_len + 1)
        self._seconds(prefix, work._replace(prompts=few, output_len=WARM_UP_TOKENS))
        return work.prompts * work.output_len / self._seconds(prefix, work)

    def _tokens(self, count: int) -> list[int]:
        return self._generator.choices(VOCABULARY, k=count)

    def _seconds(self, prefix: list[int], work: Workload) -> float:
        prompts = [
            {"prompt_token_ids": prefix + self._tokens(work.input_len)} for _ in range(work.prompts)
        ]
        params = self._engine.SamplingParams(
            temperature=self._temperature, max_tokens=work.output_len, ignore_eos=True
        )
        start = time.perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        lengths = [len(result.outputs[0].token_ids) for result in results]
        if lengths != [work.output_len] * work.prompts:
            raise RuntimeError("a completion has the wrong length, so the run does not count")
        return time.perf_counter() - start


def workload(text: str) -> Workload:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?:\+(\d+))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 64x2000x200 or 64x200x200+16384")
    return Workload(text, *map(int, found.groups("0")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=("vllm", "octavo"))
    parser.add_argument("out", type=Path, help="JSON, rewritten after each workload")
    parser.add_argument("workloads", type=workload, nargs="+", metavar="PxIxO[+N]")
    parser.add_argument("--model", type=Path, required=True, help="a folder with a config.json")
    parser.add_argument("--quantization")
    parser.add_argument(
        "--temperature",
        type=float,
        default=1.0,
        help="above 0, streams differ from each other and so reach different experts",
    )
    parser.add_argument(
        "--options",
        type=json.loads,
        default={},
        help='more options for LLM, such as {"attention_backend": "OCTAVO"}',
    )
    return parser.parse_intermixed_args()


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    longest = max(work.prefix_len + work.input_len + work.output_len for work in args.workloads)
    options = {
        "model": str(args.model),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "quantization": args.quantization,
        "kv_cache_dtype": "fp8",
        "enable_prefix_caching": any(work.prefix_len for work in args.workloads),
        "gpu_memory_utilization": 0.9,
        "max_model_len": longest + WARM_UP_TOKENS,
        "max_num_batched_tokens": 8192,
        "max_num_seqs": 512,
    }
    return {name: value for name, value in (options | args.options).items() if value is not None}


def main() -> None:
    args = parse_arguments()
    options = engine_options(args)
    start = time.perf_counter()
    engine = importlib.import_module(args.engine)
    contender = Contender(engine, options, args.temperature)
    start_up = time.perf_counter() - start
    print(f"{args.engine} {engine.__version__} started in {start_up:.1f} s", flush=True)

    rates: dict[str, float] = {}
    report = {
        "format": "octavo-compare-vllm",
        "format_version": FORMAT_VERSION,
        "engine": args.engine,
        "engine_version": engine.__version__,
        "options": options,
        "temperature": args.temperature,
        "start_up_seconds": start_up,
        "output_tokens_per_second": rates,
    }
    for work in args.workloads:
        rates[work.name] = contender.tokens_per_second(work)
        print(f"{args.engine} {work.name}: {rates[work.name]:,.1f} output tokens/s", flush=True)
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":  # vLLM spawns its engine, which imports this file again.
    main()

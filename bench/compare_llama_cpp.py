"""Prompt and generation speed on the CPU in Octavo and in llama.cpp, on the same weights and cores.

Needs the `gguf` and `safetensors` packages, and llama.cpp's `llama-batched-bench`. The two engines
take turns, and each figure is the best of its runs. The status is 1 if a target for 16-bit weights
is missed.
"""

import argparse
import functools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from write_gguf import write_gguf
from write_int4 import write_int4

from octavo import LLM, SamplingParams
from octavo._requests.batch import make_batch, run_batch
from octavo._requests.prompts import encode_prompts


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    decode_steps: int
    """With none, the prompt is timed. Otherwise only these steps are."""
    target: float


@dataclass(frozen=True)
class Width:
    quantization: str | None
    gguf_types: tuple[str, ...]


WORKLOADS = (
    Workload("a 512-token prompt", streams=1, prompt_tokens=512, decode_steps=0, target=1),
    Workload("1 stream", streams=1, prompt_tokens=32, decode_steps=32, target=1),
    Workload("16 streams", streams=16, prompt_tokens=32, decode_steps=32, target=1.2),
)
WIDTHS = {16: Width(None, ("BF16", "F16")), 8: Width("fp8", ("Q8_0",)), 4: Width(None, ("Q4_0",))}

Runner = Callable[[Workload], float]
"""Runs a workload once, and returns its tokens a second."""


def run_octavo(llm: LLM, work: Workload) -> float:
    """`LLM.generate`'s own steps, with the time noted whenever tokens arrive."""
    prompts = [
        {"prompt_token_ids": random.choices(range(256), k=work.prompt_tokens)}
        for _ in range(work.streams)
    ]
    params = SamplingParams(temperature=0, max_tokens=1 + work.decode_steps, ignore_eos=True)
    requests = make_batch(llm._maker, encode_prompts(llm._model, prompts), [params] * work.streams)
    arrivals: list[tuple[float, int]] = []
    start = time.perf_counter()
    run_batch(
        llm._model.engine,
        requests,
        lambda made: arrivals.append((time.perf_counter(), made.tokens)),
    )
    end, total = arrivals[-1]
    if work.decode_steps == 0:
        return work.streams * work.prompt_tokens / (end - start)
    start, before = next(arrival for arrival in arrivals if arrival[1] >= work.streams)
    return (total - before) / (end - start)


def run_llama_cpp(command: list[str], work: Workload) -> float:
    """llama.cpp's own clock, which leaves out loading and a warm-up."""
    context = work.streams * (work.prompt_tokens + work.decode_steps)
    sizes = {"-npl": work.streams, "-npp": work.prompt_tokens, "-ntg": work.decode_steps}
    flags = [str(word) for flag in {**sizes, "-c": context}.items() for word in flag]
    done = subprocess.run(
        [*command, *flags, "--output-format", "jsonl"], capture_output=True, text=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not lines:
        raise RuntimeError(f"{' '.join(done.args)} gave no result:\n{done.stderr[-2000:]}")
    result = json.loads(lines[0].replace("-nan", "nan").replace("nan", "null"))  # 0 steps in 0 s
    return float(result["speed_tg" if work.decode_steps else "speed_pp"])


def llama_cpp_runners(
    program: str, model: str, width: Width, threads: int, folder: Path
) -> dict[str, Runner]:
    """One for each of llama.cpp's settings, by name."""
    runners: dict[str, Runner] = {}
    for type_name in width.gguf_types:
        path = folder / f"{type_name}.gguf"
        write_gguf(model, type_name, path)
        for flash in ("on", "off"):
            command = [program, "-m", str(path), "-t", str(threads), "-ngl", "0", "-fa", flash]
            runners[f"{type_name}, -fa {flash}"] = functools.partial(run_llama_cpp, command)
    return runners


def race(
    work: Workload, ours: Runner, theirs: dict[str, Runner], seconds: float
) -> tuple[float, float, str]:
    """Octavo's best speed, llama.cpp's, and the setting that gave it.

    Every setting runs once, and then the two fastest run until the time is up. Octavo runs beside
    each, and is credited only with the runs beside the winner, so both get as many tries.
    """
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in theirs}

    def best(name: str) -> tuple[float, float]:
        return max(own for own, _ in rounds[name]), max(peer for _, peer in rounds[name])

    deadline = time.monotonic() + seconds
    leaders = list(theirs)
    while True:
        for name in leaders:
            rounds[name].append((ours(work), theirs[name](work)))
        leaders = sorted(theirs, key=lambda name: -best(name)[1])[:2]
        if time.monotonic() > deadline:
            return *best(leaders[0]), leaders[0]


def load_octavo(model: str, bits: int, group_size: int, pack_head: bool) -> LLM:
    options = {"device": "cpu", "enable_prefix_caching": False}
    if bits != 4:
        return LLM(model, quantization=WIDTHS[bits].quantization, **options)
    with tempfile.TemporaryDirectory() as folder:
        write_int4(model, Path(folder) / "int4", group_size, pack_head)
        return LLM(Path(folder) / "int4", **options)


def describe(program: str) -> str:
    done = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    lines = (done.stdout + done.stderr).splitlines()
    return next((line for line in lines if line.startswith("version")), "of unknown version")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--program", default="llama-batched-bench", help="its name or path")
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--seconds", type=float, default=6, help="the least for each row")
    parser.add_argument("--group-size", type=int, default=32, help="of Octavo's 4-bit weights")
    parser.add_argument("--wide-head", action="store_true", help="leave their head in 16 bits")
    args = parser.parse_args()
    if shutil.which(args.program) is None:
        parser.error(f"{args.program} was not found; install llama.cpp, or give --program")

    cores = len(os.sched_getaffinity(0))
    threads = int(os.environ.get("OMP_NUM_THREADS", cores))
    print(f"{args.model}: {threads} threads on {cores} cores, load {os.getloadavg()[0]:.1f}")
    print(f"llama.cpp {describe(args.program)}")
    is_met = True
    for bits in args.bits:
        width = WIDTHS[bits]
        llm = load_octavo(args.model, bits, args.group_size, pack_head=not args.wide_head)
        ours = functools.partial(run_octavo, llm)
        info = llm._model.engine.info()
        print(f"\n{bits}-bit weights: {info.kernels} on {info.device_name}\n")
        print("| workload | Octavo, tokens/s | llama.cpp | its best setting | ratio |")
        print("|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            theirs = llama_cpp_runners(args.program, args.model, width, threads, Path(folder))
            for work in WORKLOADS:
                ours(work)  # The warm-up.
                own, peer, setting = race(work, ours, theirs, args.seconds)
                is_met &= bits != 16 or own / peer >= work.target
                cells = work.name, f"{own:,.1f}", f"{peer:,.1f}", setting, f"{own / peer:.2f}"
                print(f"| {' | '.join(cells)} |", flush=True)
    if 16 in args.bits:
        targets = ", ".join(f"{work.target:g} for {work.name}" for work in WORKLOADS)
        print(f"\nspeed: {'met' if is_met else 'MISSED'}; at 16 bits, the targets are {targets}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())

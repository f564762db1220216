"""Latency against request rate through the server: chunking off and on, 16-bit and FP8 cache.

Each shape runs with random weights on the sonnet workload, and the results are saved in FOLDER.
--redraw makes the plots and Markdown tables from them, and needs no GPU.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers

from octavo import _cli
from octavo._cli.flags import positive
from octavo.bench._load import plot, results, workloads
from octavo.bench._pictures import check_can_draw

SHAPES = Path(__file__).parent / "shapes"
# Requests a second that suit an H100 with FP8 weights.
RATES: dict[str, list[float]] = {"llama-3.1-8b": [10, 30, 50, 70, 90], "llama-2-13b": [25]}
# Limits so wide that only the device and its cache make a request wait.
SERVER_FLAGS = "--load-format dummy --max-model-len 1024 --max-num-seqs 1024 --max-queue-len 1M"
PATIENCE_SECONDS = 60  # For the server's start, and for one request.


class Setup(NamedTuple):
    label: str
    is_chunked: bool
    cache: str


SETUPS = {
    "whole-16": Setup("whole prompts, 16-bit cache", False, "auto"),
    "whole-fp8": Setup("whole prompts, FP8 cache", False, "fp8"),
    "chunked-16": Setup("chunked, 16-bit cache", True, "auto"),
    "chunked-fp8": Setup("chunked, FP8 cache", True, "fp8"),
}


def result_path(folder: Path, shape: Path, setup_name: str) -> Path:
    return folder / f"{shape.name}-{setup_name}.json"


def save_model(shape: Path, folder: Path) -> None:
    """The shape with a tokenizer in which every token is a word, the workload's among them."""
    config = (shape / "config.json").read_text()
    (folder / "config.json").write_text(config)
    words = itertools.chain(sorted(set(workloads.WORDS)), (f"w{n}" for n in itertools.count()))
    vocabulary = dict(zip(words, range(json.loads(config)["vocab_size"]), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


@contextlib.contextmanager
def serve(model: Path, flags: Sequence[str], log: Path) -> Iterator[str]:
    """Gives the server's address. Its memory is free again when the block has been left."""
    command = [sys.executable, "-m", "octavo", "serve", str(model), "--port", "0", *flags]
    environment = os.environ | {"VLLM_API_KEY": ""}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (address := re.search(r"listening on (\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.05)
            yield address[1]
        finally:
            server.kill()


def sweep(url: str, rates: Sequence[float], seconds: float, label: str, path: Path) -> None:
    flags = ["--base-url", url, "--workload", "sonnet", "--timeout", str(PATIENCE_SECONDS)]
    flags += ["--request-rate", *map(str, rates), "--seconds", str(seconds)]
    with contextlib.redirect_stdout(sys.stderr):
        if _cli.main(["bench", "serve", *flags, "--label", label, "--json", str(path)]):
            raise RuntimeError("the load test failed")


def note_server(path: Path, flags: Sequence[str], log: str) -> None:
    """Adds what a client cannot see: the server's flags, its device and its cache."""
    result = results.load(path)
    said = dict(re.findall(r" INFO octavo: (kernels|cache): (.*)", log))
    result.settings["server"] = {"flags": shlex.join(flags), **said}
    results.save(result, path)


def measure(shape: Path, setup_name: str, model: Path, args: argparse.Namespace) -> bool:
    """Whether it succeeded. The rates that were done before a failure are kept."""
    setup, began = SETUPS[setup_name], time.monotonic()
    flags = [*SERVER_FLAGS.split(), "--kv-cache-dtype", setup.cache, *args.engine_flags]
    flags += args.chunked_flags if setup.is_chunked else ["--no-enable-chunked-prefill"]
    saved, log = result_path(args.folder, shape, setup_name), model / "server.log"
    saved.unlink(missing_ok=True)
    failure = None
    try:
        with serve(model, ["--served-model-name", shape.name, *flags], log) as url:
            sweep(url, args.rates or RATES[shape.name], args.seconds, setup.label, saved)
    except RuntimeError as error:
        failure = error
    if saved.exists():
        note_server(saved, flags, log.read_text())
    news = [line for line in log.read_text().splitlines() if " 200 in " not in line]
    outcome = f"{failure or 'done'} after {time.monotonic() - began:.0f} s"
    print(*news[-30:], f"{shape.name}, {setup.label}: {outcome}\n", sep="\n", file=sys.stderr)
    return failure is None


def measure_all(args: argparse.Namespace) -> bool:
    """Whether every setup succeeded. One that fails does not stop the others."""
    args.folder.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as model:
            save_model(shape, Path(model))
            outcomes += [measure(shape, name, Path(model), args) for name in args.setups]
    return all(outcomes)


def table(runs: Sequence[results.Result]) -> str:
    latencies = list(itertools.product(("ttft", "itl", "tpot"), ("median", "p99")))
    rows = [["requests/s", "setup", "failed", "output tokens/s"]]
    rows[0] += [f"{name.upper()} {statistic}" for name, statistic in latencies]
    rows.append(["---"] * len(rows[0]))
    points = [(point, run.label) for run in runs for point in run.points]
    for point, label in sorted(points, key=lambda pair: pair[0].request_rate or 0):
        rate, speed = point.request_rate, point.output_tokens_per_second
        rows.append([f"{rate:g}", label, str(point.failed), f"{speed:,.0f}"])
        rows[-1] += [f"{point.figure('.'.join(latency)):,.1f}" for latency in latencies]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def redraw(args: argparse.Namespace) -> bool:
    """Whether every shape had results. One with a single rate gets no plot."""
    outcomes = []
    for shape in args.shapes:
        paths = [result_path(args.folder, shape, name) for name in args.setups]
        runs = [results.load(path) for path in paths if path.exists()]
        outcomes.append(bool(runs))
        if not runs:
            print(f"{args.folder} has no results for {shape.name}", file=sys.stderr)
            continue
        print(f"{shape.name}, latencies in ms:\n\n{table(runs)}\n")
        if any(len(run.points) > 1 for run in runs):
            picture = args.folder / f"{shape.name}.png"
            check_can_draw(picture)
            plot.draw(runs, picture)
    return all(outcomes)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--shapes", nargs="+", default=list(RATES), help="names in bench/shapes, or folders")
    add("--setups", nargs="+", choices=SETUPS, default=list(SETUPS), help="default: all")
    add("--rates", type=positive, nargs="+", help=f"requests a second (default: {RATES})")
    add("--seconds", type=positive, default=6, help="of arrivals at each rate (default: 6)")
    add(
        "--engine-flags",
        type=shlex.split,
        default="--quantization fp8",
        help="for every server, in one string (default: '%(default)s')",
    )
    add(
        "--chunked-flags",
        type=shlex.split,
        default="--max-num-batched-tokens 512",
        help="for those that chunk, likewise (default: '%(default)s')",
    )
    add("--redraw", action="store_true", help="measure nothing, and draw what FOLDER holds")
    args = parser.parse_args()
    args.shapes = [SHAPES / s if (SHAPES / s).is_dir() else Path(s).resolve() for s in args.shapes]
    for shape in () if args.redraw else args.shapes:
        if not (shape / "config.json").is_file():
            parser.error(f"there is no {shape / 'config.json'}")
        if not (args.rates or shape.name in RATES):
            parser.error(f"{shape.name} has no default rates; give --rates")
    return args


def main() -> int:
    args = parse_arguments()
    try:
        return int(not (redraw if args.redraw else measure_all)(args))
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())

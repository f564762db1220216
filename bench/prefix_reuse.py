"""Three ratios of prefix reuse: `n` completions against one, a prompt that returns from the host
tier against computing it, and throughput with the tier against without.

Takes the engine's flags. The defaults suit Llama-3.1-8B with an FP8 cache, and pin 64 GiB.
"""

import argparse
import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from octavo import SamplingParams
from octavo._cli.flags import add_engine_flags, count, engine_options, positive
from octavo._model import load_model
from octavo._options import EngineOptions
from octavo._requests.batch import make_batch, run_batch
from octavo._requests.prompts import Prompt
from octavo._requests.request import RequestMaker

PAUSE_SECONDS = 0.2
"""Before each measurement, so that the last one's copies are done."""


class Bench:
    def __init__(self, options: EngineOptions) -> None:
        self._model = load_model(options)
        self._maker = RequestMaker(self._model, seed=0)
        self._draw = random.Random(0)
        self.engine = self._model.engine

    def prompt(self, length: int) -> Prompt:
        return Prompt(None, self._draw.choices(range(self._model.vocab_size), k=length))

    def first_tokens(self, prompt: Prompt, n: int = 1) -> float:
        """The seconds until each of `n` completions has a token."""
        params = SamplingParams(n=n, max_tokens=4, ignore_eos=True)
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        (request,) = make_batch(self._maker, [prompt], [params])
        self.engine.add(request.engine_requests)
        firsts: dict[int, float] = {}
        unfinished = n
        while unfinished:
            for event in self.engine.poll(math.inf):
                if event.token is None:
                    raise RuntimeError(event.message)
                firsts.setdefault(event.id, time.perf_counter())
                unfinished -= event.finish_reason is not None
        return max(firsts.values()) - start

    def throughput(self, streams: int, input_len: int, output_len: int) -> float:
        """Output tokens a second, prompts included."""
        params = SamplingParams(max_tokens=output_len, ignore_eos=True)
        prompts = [self.prompt(input_len) for _ in range(streams)]
        self.first_tokens(self.prompt(input_len))
        requests = make_batch(self._maker, prompts, [params] * streams)
        start = time.perf_counter()
        run_batch(self.engine, requests, lambda _: None)
        return streams * output_len / (time.perf_counter() - start)


@contextlib.contextmanager
def started(options: EngineOptions) -> Iterator[Bench]:
    bench = Bench(options)
    with contextlib.closing(bench.engine):
        yield bench


def measure_forks(options: EngineOptions, args: argparse.Namespace) -> None:
    with started(options) as bench:
        bench.first_tokens(bench.prompt(args.fork_len), args.n)
        one, many = (
            statistics.median(
                bench.first_tokens(bench.prompt(args.fork_len), n) for _ in range(args.repeats)
            )
            for n in (1, args.n)
        )
    print(
        f"first tokens of {args.fork_len:,} tokens: {1e3 * many:.1f} ms with n={args.n}, "
        f"{1e3 * one:.1f} ms with n=1; ratio {many / one:.3f}"
    )


def measure_return(options: EngineOptions, args: argparse.Namespace) -> None:
    """The device's pool holds one prompt, so each evicts the one before."""
    pages = args.return_len // options.block_size + 2
    small = replace(
        options, num_gpu_blocks_override=pages, max_num_seqs=1, kv_offloading_size=args.return_tier
    )
    computing, returning = [], []
    with started(small) as bench:
        for _ in range(args.repeats):
            prompts = [bench.prompt(args.return_len) for _ in range(2)]
            computing += [bench.first_tokens(prompt) for prompt in prompts]
            returning += [bench.first_tokens(prompt) for prompt in prompts]
        share = bench.engine.stats().host_hits / (len(returning) * args.return_len)
    computed, returned = statistics.median(computing), statistics.median(returning)
    print(
        f"first token of {args.return_len:,} tokens: {1e3 * returned:.1f} ms with {share:.1%} from "
        f"the host, {1e3 * computed:.1f} ms computed; ratio {returned / computed:.3f}"
    )


def measure_cost(options: EngineOptions, args: argparse.Namespace) -> None:
    speeds = []
    for size in (0, args.cost_tier):
        with started(replace(options, kv_offloading_size=size)) as bench:
            speeds.append(bench.throughput(*args.work))
            stats = bench.engine.stats()
    print(
        f"{'x'.join(map(str, args.work))}: {speeds[1]:,.0f} tokens/s with the host tier "
        f"({stats.host_stores:,} pages stored, {stats.preemptions} preemptions), "
        f"{speeds[0]:,.0f} without; ratio {speeds[1] / speeds[0]:.3f}"
    )


MEASURES = {"forks": measure_forks, "return": measure_return, "cost": measure_cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=MEASURES, nargs="+", default=list(MEASURES))
    add("--repeats", type=count, default=3, help="of each time to first token")
    add("--n", type=count, default=16, help="completions of one prompt")
    add("--fork-len", type=count, default=16384, help="tokens in that prompt")
    add("--return-len", type=count, default=32768, help="tokens in the prompt that returns")
    add("--return-tier", type=positive, default=8, help="GiB; it must hold two such prompts")
    add("--work", type=count, nargs=3, default=[450, 2048, 128], help="streams, tokens in and out")
    add("--cost-tier", type=positive, default=64, help="GiB, for that work")
    add_engine_flags(parser)
    args = parser.parse_args()
    streams, *lengths = args.work
    options = engine_options(
        args,
        skip_tokenizer_init=True,
        max_num_seqs=max(streams, args.n),
        max_model_len=max(args.fork_len, args.return_len, sum(lengths)) + 16,
    )
    for name in args.only:
        MEASURES[name](options, args)


if __name__ == "__main__":
    main()

"""The pauses between a stream's tokens while long prompts arrive beside it.

Takes the engine's flags, so that a fixed budget, `--target-itl-ms` and
`--no-enable-chunked-prefill` can be compared.
"""

import argparse
import itertools
import math
import random
import statistics
import time

from octavo import SamplingParams
from octavo._cli.flags import add_engine_flags, count, engine_options
from octavo._model import load_model
from octavo._requests.prompts import Prompt
from octavo._requests.request import RequestMaker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--streams", type=count, default=64, help="requests that decode all along")
    add("--prompt-lens", type=count, nargs="+", default=[16384] * 8, help="in order of arrival")
    add("--every", type=count, default=50, help="a stream's tokens between two arrivals")
    add_engine_flags(parser)
    args = parser.parse_args()
    model = load_model(engine_options(args, skip_tokenizer_init=True, enable_prefix_caching=False))
    maker, draw = RequestMaker(model, seed=0), random.Random(0)

    def submit(prompt_tokens: int, max_tokens: int) -> int:
        prompt = Prompt(None, draw.choices(range(model.vocab_size), k=prompt_tokens))
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        request = maker.make(prompt, maker.check(params))
        model.engine.add(request.engine_requests)
        return next(iter(request.completions))

    watched, *_ = [submit(8, model.max_model_len - 8) for _ in range(args.streams)]
    lengths = list(args.prompt_lens)
    arrivals: dict[int, float] = {}
    times, waits = [], []
    while lengths or arrivals:
        for event in model.engine.poll(math.inf):
            now = time.perf_counter()
            if event.id in arrivals:
                waits.append(now - arrivals.pop(event.id))
            elif event.finish_reason:
                parser.exit(1, "a stream ended early; raise --max-model-len\n")
            elif event.id == watched:
                times.append(now)
                if lengths and len(times) % args.every == 0:
                    arrivals[submit(lengths.pop(0), 1)] = now
    model.warn()
    model.engine.close()

    times = times[args.every - 1 :]  # from the first arrival on
    pauses = sorted(1e3 * (b - a) for a, b in itertools.pairwise(times))
    median, tail = (pauses[len(pauses) * percent // 100] for percent in (50, 99))
    print(f"{len(pauses)} pauses: median {median:.1f} ms, 99th percentile {tail:.1f} ms")
    print(f"prompts take {statistics.mean(waits):.2f} s on average")
    print(f"streams get {args.streams * len(pauses) / (times[-1] - times[0]):,.0f} tokens/s")


if __name__ == "__main__":
    main()

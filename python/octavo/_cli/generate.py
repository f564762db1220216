"""`octavo generate`: text to stdout, and everything else to stderr."""

import argparse
import dataclasses
import io
import sys
import time
from collections import deque
from collections.abc import Iterable

from octavo._cli.flags import add_engine_flags, count, engine_options
from octavo._model import load_model
from octavo._requests.batch import Progress, make_batch, run_batch
from octavo._requests.completion import Completion
from octavo._requests.prompts import encode_prompts
from octavo._requests.request import RequestMaker
from octavo._sampling import SamplingParams
from octavo._stall import offline_step_timeout

_DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument(
        "prompts", metavar="PROMPT", nargs="+", help="several run together and print in order"
    )
    default = "default: from generation_config.json, else"
    parser.add_argument(
        "--max-tokens",
        type=count,
        metavar="N",
        help=f"per prompt ({default} {_DEFAULT_MAX_TOKENS})",
    )
    parser.add_argument("--temperature", type=float, metavar="T", help=f"0 is greedy ({default} 1)")


def run(args: argparse.Namespace) -> int:
    flags = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    given = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # A bad value need not wait for the model to load.
    options = engine_options(args)
    model = load_model(options)
    params = dataclasses.replace(model.default_sampling(max_tokens=_DEFAULT_MAX_TOKENS), **given)
    prompts = encode_prompts(model, args.prompts)
    maker = RequestMaker(model, options.seed)
    requests = make_batch(maker, prompts, [params] * len(prompts), streamed=True)
    completions = [each for request in requests for each in request.completions.values()]

    printer = _Printer(completions)
    run_batch(model.engine, requests, printer.on_step, offline_step_timeout(options))
    model.warn()
    prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
    speed, cache = printer.speed(), model.describe_cache()
    print(f"octavo: {prompt_tokens} prompt tokens, {speed}; cache: {cache}", file=sys.stderr)
    return int(any(completion.finish_reason == "error" for completion in completions))


class _Printer:
    """Streams the first unfinished completion, while the later ones gather their text."""

    def __init__(self, completions: Iterable[Completion]) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # The terminal may not speak UTF-8.
        self._waiting = deque(completions)
        self._start = time.perf_counter()
        self._first_seconds = self._seconds = 0.0
        self._tokens = 0

    def on_step(self, progress: Progress) -> None:
        self._seconds, self._tokens = time.perf_counter() - self._start, progress.tokens
        self._first_seconds = self._first_seconds or self._seconds
        while self._waiting:
            sys.stdout.write(self._waiting[0].take_delta())
            if self._waiting[0].finish_reason is None:
                break
            sys.stdout.write("\n")
            self._waiting.popleft()
        sys.stdout.flush()

    def speed(self) -> str:
        return (
            f"{self._tokens} generated in {self._seconds:.2f} s: "
            f"{self._tokens / self._seconds:,.1f} tokens/s, "
            f"the first after {self._first_seconds * 1000:,.0f} ms"
        )

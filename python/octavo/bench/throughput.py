"""`octavo bench throughput`: offline generation from random prompts, prefill included."""

import argparse
import contextlib
import json
import random
import time
from pathlib import Path
from typing import Any

import octavo
from octavo._cli.flags import add_engine_flags, count, engine_options
from octavo._files import write_whole
from octavo._model import Model, load_model
from octavo._options import EngineOptions
from octavo._requests.batch import make_batch, run_batch
from octavo._requests.prompts import Prompt
from octavo._requests.request import RequestMaker
from octavo._sampling import SamplingParams

_FORMAT_VERSION = 1
_WARM_UP_TOKENS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    for flag, default, meaning in (
        ("--input-len", 128, "tokens in each prompt"),
        ("--output-len", 128, "tokens to generate for each"),
        ("--num-prompts", 64, "prompts, all submitted at once"),
    ):
        parser.add_argument(
            flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the result here")


def run(args: argparse.Namespace) -> int:
    params = SamplingParams(
        temperature=args.temperature, max_tokens=args.output_len, ignore_eos=True
    )
    options = engine_options(
        args, skip_tokenizer_init=args.tokenizer is None, enable_prefix_caching=False
    )
    if args.json and not args.json.parent.is_dir():
        raise FileNotFoundError(f"--json: there is no folder {args.json.parent}; create it first")
    model = load_model(options)
    with contextlib.closing(model.engine):
        result = _measure(model, options, params, args.input_len, args.num_prompts)
    print(
        f"{args.num_prompts} prompts, {args.input_len} tokens in and {args.output_len} out, "
        f"in {result['seconds']:.2f} s "
        f"({result['steps']} steps, {result['preemptions']} preemptions)\n"
        f"{result['output_tokens_per_second']:,.1f} output tokens/s, "
        f"{result['total_tokens_per_second']:,.1f} total tokens/s, "
        f"{result['requests_per_second']:,.2f} requests/s"
    )
    if (experts := result["experts_reached"]) is not None:
        print(f"a step reached {experts:.1f} of a layer's experts, on average")
    if args.json:
        write_whole(args.json, json.dumps(result, indent=2) + "\n")
    return 0


def _measure(
    model: Model, options: EngineOptions, params: SamplingParams, input_len: int, num_prompts: int
) -> dict[str, Any]:
    info, output_len = model.engine.info(), params.max_tokens or 0
    if input_len + output_len > (limit := min(model.max_model_len, info.token_capacity)):
        raise ValueError(
            f"--input-len and --output-len add up to {input_len + output_len}, but the model's "
            f"length and the cache allow {limit}; lower them"
        )
    # The warm-up fills a step or two, with prompts that the timed run does not repeat.
    num_warm_up = min(num_prompts, info.max_num_batched_tokens // input_len + 1)
    prompts = _random_prompts(num_warm_up + num_prompts, input_len, model.vocab_size, options.seed)
    maker = RequestMaker(model, options.seed)
    brief = SamplingParams(
        temperature=params.temperature, max_tokens=min(output_len, _WARM_UP_TOKENS), ignore_eos=True
    )
    _generate(model, maker, prompts[:num_warm_up], brief)

    reached_before, routings_before = model.engine.experts_reached()
    before, start = model.engine.stats(), time.perf_counter()
    _generate(model, maker, prompts[num_warm_up:], params)
    seconds, after = time.perf_counter() - start, model.engine.stats()
    reached, routings = model.engine.experts_reached()
    routings -= routings_before
    return {
        "format_version": _FORMAT_VERSION,
        "octavo_version": octavo.__version__,
        "device": info.device_name,
        "kernels": info.kernels,
        "options": vars(options),
        "dtype": model.dtype,
        "weights": model.engine.weight_kinds(),
        "cache_dtype": model.cache_dtype,
        "cache_tokens": info.token_capacity,
        "cache_requests": info.request_capacity,
        "max_num_batched_tokens": info.max_num_batched_tokens,
        "num_prompts": num_prompts,
        "input_len": input_len,
        "output_len": output_len,
        "temperature": params.temperature,
        "seconds": seconds,
        "steps": after.steps - before.steps,
        "preemptions": after.preemptions - before.preemptions,
        "experts_reached": (reached - reached_before) / routings if routings else None,
        "requests_per_second": num_prompts / seconds,
        "output_tokens_per_second": num_prompts * output_len / seconds,
        "total_tokens_per_second": num_prompts * (input_len + output_len) / seconds,
    }


def _random_prompts(number: int, length: int, vocab_size: int, seed: int) -> list[Prompt]:
    """No two are equal: their first tokens spell distinct numbers in base `vocab_size`."""
    generator = random.Random(seed)
    digits = min(length, 3)
    if number > vocab_size**digits:
        raise ValueError(f"there are not {number} distinct prompts so short; raise --input-len")
    prompts = []
    for serial in generator.sample(range(vocab_size**digits), number):
        head = [serial // vocab_size**digit % vocab_size for digit in range(digits)]
        prompts.append(Prompt(None, head + generator.choices(range(vocab_size), k=length - digits)))
    return prompts


def _generate(
    model: Model, maker: RequestMaker, prompts: list[Prompt], params: SamplingParams
) -> None:
    requests = make_batch(maker, prompts, [params] * len(prompts))
    run_batch(model.engine, requests, lambda _: None)
    for request in requests:
        (output,) = request.output().outputs
        if len(output.token_ids) != params.max_tokens:
            raise RuntimeError(
                f"a completion ended after {len(output.token_ids)} of {params.max_tokens} tokens "
                f"({output.stop_reason or output.finish_reason}), so the run does not count"
            )

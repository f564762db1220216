"""`octavo bench serve`: streamed load on any OpenAI-compatible server."""

import argparse
import dataclasses
import itertools
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import uvloop
from tqdm import tqdm

import octavo
from octavo._checkpoint.files import locate
from octavo._cli.flags import count, json_object, positive
from octavo._sockets import allow_many_sockets
from octavo._text.tokenizer import Tokenizer
from octavo.bench._load import client, plot, results, workload_flags, workloads
from octavo.bench._load.summary import LATENCIES, summarise
from octavo.bench._load.tables import table
from octavo.bench._pictures import check_can_draw

_WARM_UP = workloads.Ask("Say hello.", 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    add("--endpoint", choices=("completions", "chat"), default="completions")
    add("--model", metavar="NAME", help="default: the first that the server lists")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder (default: the model's root)")
    add("--api-key", metavar="KEY")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="null removes a field")
    add("--timeout", type=positive, default=600, metavar="S", help="a request's (default: 600)")

    workload_flags.add_arguments(parser)

    add = parser.add_argument_group("load: several values make a sweep").add_argument
    add(
        "--request-rate",
        type=positive,
        nargs="+",
        default=[math.inf],
        metavar="R",
        help="Poisson arrivals a second (default: inf, all at once)",
    )
    add("--max-concurrency", type=count, nargs="+", default=[None], metavar="N")

    add = parser.add_argument_group("report").add_argument
    add(
        "--goodput",
        type=_objective,
        nargs="+",
        default=[("ttft", 2000.0), ("tpot", 100.0)],
        metavar="NAME:MS",
        help=f"limits on {', '.join(LATENCIES)} (default: ttft:2000 tpot:100)",
    )
    add("--label", metavar="TEXT", help="the run's name in tables and plots")
    add("--json", type=Path, metavar="OUT", help="save the result, for `octavo bench plot`")
    add("--plot", type=Path, metavar="OUT", help="a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    shape = workload_flags.shape_of(args)
    if args.seconds and (args.num_prompts or math.isinf(args.seconds * max(args.request_rate))):
        raise ValueError(
            "--seconds must be finite, with a finite --request-rate and no --num-prompts"
        )
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {path.parent}; create it first")
    if args.plot:
        check_can_draw(args.plot)
    allow_many_sockets()
    target, tokenizer = _connect(args)
    asks = workload_flags.asks_of(args, shape, tokenizer)

    (warm_up,) = uvloop.run(client.send_all(target, [_WARM_UP], [0], None, lambda: None))
    if warm_up.error:
        raise RuntimeError(f"the warm-up request failed: {warm_up.error}")
    result = results.Result(
        label=args.label or (args.json.stem if args.json else args.workload),
        settings={
            "octavo_version": octavo.__version__,
            "model": target.model,
            **{
                name: getattr(args, name) for name in ("endpoint", "workload", "seed", "extra_body")
            },
            **(vars(shape) if shape else {"dataset": args.dataset_path.name}),
            "goodput": dict(args.goodput),
        },
        points=[],
    )
    for rate, concurrency in itertools.product(args.request_rate, args.max_concurrency):
        result.points.append(_measure(args, target, asks, rate, concurrency))
        if args.json:  # After each level, so that an interrupted sweep keeps what it has.
            results.save(result, args.json)

    print(table(result))
    if args.plot:
        plot.draw([result], args.plot)
    errors = [point.first_error for point in result.points if point.failed]
    if errors:
        print(f"octavo: error: some requests failed, the first with {errors[0]}", file=sys.stderr)
    return int(bool(errors))


def _measure(
    args: argparse.Namespace,
    target: client.Target,
    source: Iterator[workloads.Ask],
    rate: float,
    concurrency: int | None,
) -> results.Point:
    """Each level takes new prompts, or the prefix cache would favour the later ones."""
    asks = list(itertools.islice(source, workload_flags.asks_at(args, rate)))
    offsets = client.poisson_offsets(len(asks), rate, random.Random(args.seed))
    requests = sum(1 + len(ask.follow_ups) for ask in asks)
    with tqdm(desc=f"rate {rate:g}", total=requests, leave=False, disable=None) as bar:
        timings = uvloop.run(client.send_all(target, asks, offsets, concurrency, bar.update))
    return summarise(timings, rate, concurrency, dict(args.goodput))


def _connect(args: argparse.Namespace) -> tuple[client.Target, Tokenizer]:
    if not args.base_url.startswith(("http://", "https://")):
        raise ValueError(f"--base-url must begin with http:// or https://, unlike {args.base_url}")
    base_url = args.base_url.rstrip("/").removesuffix("/v1")
    target = client.Target(
        base_url, args.api_key, args.timeout, args.endpoint == "chat", extra_body=args.extra_body
    )
    model, source = args.model, args.tokenizer
    if not (model and source):
        roots = {card["id"]: card.get("root") for card in uvloop.run(client.list_models(target))}
        model = model or next(iter(roots))
        source = source or roots.get(model) or model
    try:
        return dataclasses.replace(target, model=model), Tokenizer(locate(source))
    except (OSError, ValueError) as error:
        raise ValueError(f"no tokenizer at {source}; name one with --tokenizer ({error})") from None


def _objective(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    if name not in LATENCIES:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ttft:500")
    return name, positive(limit)

"""`octavo eval`: what FP8 costs on a model and a text, against the 16-bit run."""

import argparse
import contextlib
import dataclasses
import json
import logging
from pathlib import Path

from tqdm import tqdm

import octavo
from octavo._cli.flags import MODEL_FLAGS, add_engine_flags, count, engine_options, output_file
from octavo._files import write_whole
from octavo._quality.advice import advise
from octavo._quality.retrieval import Haystack
from octavo._quality.scores import run_text, score_layers, score_runs
from octavo._quality.settings import NAMES, Settings, split_by_scales
from octavo._quality.summary import summarize
from octavo._quality.tables import print_layers, print_retrieval, print_scores
from octavo._quality.text import Encoder, read_text
from octavo._source import Source

_log = logging.getLogger("octavo")

_FORMAT = "octavo-eval"
_FORMAT_VERSION = 1
_USUAL_TOKENS = 32_768
_LAYER_TOKENS = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser, only=(*MODEL_FLAGS, "kv_scales", "kv_cache_dtype_skip_layers"))
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="text like yours")
    parser.add_argument(
        "--num-tokens",
        type=count,
        metavar="N",
        help="read at most so many, in windows of --max-model-len "
        f"(default: {_USUAL_TOKENS}, or one window if that is longer)",
    )
    parser.add_argument(
        "--settings", nargs="+", choices=NAMES, default=NAMES, help="what to compare (default: all)"
    )
    parser.add_argument(
        "--threshold",
        type=_percent,
        default="1",
        metavar="PERCENT",
        help="advise only settings that change perplexity by at most this (default: 1%%)",
    )
    for part, meaning in (("layers", "rank the layers"), ("retrieval", "look for planted facts")):
        parser.add_argument(
            f"--{part}", action=argparse.BooleanOptionalAction, default=True, help=meaning
        )
    parser.add_argument(
        "--json", type=output_file, metavar="OUT", help="also write the result here"
    )


def run(args: argparse.Namespace) -> int:
    text = read_text(args.text, args.json)
    source = Source(engine_options(args))
    encoder, length = Encoder(source), source.max_model_len
    windows = encoder.windows(text, length, args.num_tokens or max(_USUAL_TOKENS, length))
    haystack = Haystack(encoder, windows[0], length)
    searches = args.retrieval and haystack.fits
    longest = max(len(windows[0]), len(haystack.tokens) if searches else 0)
    settings = Settings(source, args.settings, longest)
    if args.retrieval and not searches:
        settings.left_out["retrieval"] = f"its facts do not fit in {length} tokens"
    if len(windows[0]) < length:
        _log.info(
            "only %d of %d positions are measured; the rest need more text, or more --num-tokens",
            *(len(windows[0]), length),
        )

    runs = (1 + len(settings.trials)) * (len(windows) + searches)
    runs += args.layers * len(source.attention)
    with tqdm(desc="Evaluating", total=runs, unit="run", disable=None, leave=False) as bar:
        found = run_text(settings, windows, bar.update)
        scores = score_runs(found)
        start = windows[0][:_LAYER_TOKENS]
        layers = score_layers(settings, start, bar.update) if args.layers else []
        retrieval = haystack.search(settings, bar.update) if searches else {}

    print_scores(scores)
    if layers:
        print_layers(layers, len(start), settings.cache.wide_layers)
    if retrieval:
        print_retrieval(retrieval, len(haystack.tokens))
    for name, why in settings.left_out.items():
        print(f"\n{name} is left out: {why}")
    advice = advise(settings, found, args.threshold)
    print("", *summarize(advice, args.model, source.device, length), sep="\n")
    if args.json:
        # Programs loop over `scores` and `retrieval`, so the runs without the file stand apart.
        scores, default_scores = split_by_scales(scores)
        retrieval, default_retrieval = split_by_scales(retrieval)
        default_scales = settings.default_cache and {
            "kv_scales": settings.default_cache.origin_of_scales,
            "scores": default_scores,
            "retrieval": default_retrieval,
        }
        result = {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "octavo_version": octavo.__version__,
            "model": args.model,
            "text": str(args.text),
            "device": source.device,
            "dtype": source.dtype,
            "kv_scales": settings.cache.origin_of_scales,
            "layers_in_16_bits": settings.cache.wide_layers,
            "scores": scores,
            "layer_kl_divergence": layers,
            "retrieval": retrieval,
            "left_out": settings.left_out,
            "default_scales": default_scales,
            "advice": advice,
        }
        write_whole(args.json, json.dumps(result, indent=2, default=dataclasses.asdict) + "\n")
    return 0


def _percent(text: str) -> float:
    """As a share: 1 and 1% are both 0.01."""
    with contextlib.suppress(ValueError):
        if 0 < (percent := float(text.removesuffix("%"))) < 100:
            return percent / 100
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0 and below 100")

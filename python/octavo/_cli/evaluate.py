"""`octavo eval`: what FP8 costs on a model and a text, against the 16-bit run."""

import argparse
import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

import octavo
from octavo._cli.flags import MODEL_FLAGS, add_engine_flags, count, engine_options, output_file
from octavo._files import write_whole
from octavo._quality.retrieval import Haystack, Retrieval
from octavo._quality.scores import Score, Scores, score_layers, score_text
from octavo._quality.settings import NAMES, Settings
from octavo._quality.text import Encoder, read_text
from octavo._source import Source

_log = logging.getLogger("octavo")

_FORMAT = "octavo-eval"
_FORMAT_VERSION = 1
_USUAL_TOKENS = 32_768
_LAYER_TOKENS = 512
_LAYERS_SHOWN = 5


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
    runs += args.layers * len(source.mixers)
    with tqdm(desc="Evaluating", total=runs, unit="run", disable=None, leave=False) as bar:
        scores = score_text(settings, windows, bar.update)
        start = windows[0][:_LAYER_TOKENS]
        layers = score_layers(settings, start, bar.update) if args.layers else []
        retrieval = haystack.search(settings, bar.update) if searches else {}

    _print_scores(scores)
    if layers:
        _print_layers(layers, len(start), settings.cache.wide_layers)
    if retrieval:
        _print_retrieval(retrieval, len(haystack.tokens))
    for name, why in settings.left_out.items():
        print(f"\n{name} is left out: {why}")
    if args.json:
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
        }
        write_whole(args.json, json.dumps(result, indent=2, default=dataclasses.asdict) + "\n")
    return 0


def _print_scores(scores: dict[str, Scores]) -> None:
    def row(name: str, score: Score) -> list[str]:
        return [
            name,
            f"{score.first_position}-{score.last_position}",
            f"{score.tokens:,}",
            f"{score.perplexity:.3f}",
            f"{score.perplexity_change:+.2%}",
            f"{score.standard_error:.2%}",
            f"{score.kl_divergence:.5f}",
            f"{score.top1_agreement:.1%}",
        ]

    header = ["setting", "positions", "tokens", "perplexity", "change", "+/-", "KL", "top-1"]
    _print_table(header, (row(name, each.overall) for name, each in scores.items()))
    if any(len(each.by_position) > 1 for each in scores.values()):
        print("\nBy position:")
        _print_table(header, (row(name, s) for name in scores for s in scores[name].by_position))


def _print_layers(divergences: list[float], tokens: int, wide_layers: list[int]) -> None:
    print(f"\nThe layers that cost most, each alone in e4m3, over the first {tokens} tokens:")
    total = sum(divergences) or 1
    worst = sorted(enumerate(divergences), key=lambda entry: -entry[1])[:_LAYERS_SHOWN]
    rows = (
        [
            f"{layer}{' (kept in 16 bits)' * (layer in wide_layers)}",
            f"{kl:.5f}",
            f"{kl / total:.0%}",
        ]
        for layer, kl in worst
    )
    _print_table(["layer", "KL", "share"], rows)


def _print_retrieval(results: dict[str, list[Retrieval]], tokens: int) -> None:
    print(f"\nFacts planted in {tokens:,} tokens, by depth, with the right answer's probability:")
    depths = [f"{each.depth:.0%}" for each in next(iter(results.values()))]
    rows = (
        [name, *(f"{'found' if each.found else 'missed'} {each.probability:.2f}" for each in found)]
        for name, found in results.items()
    )
    _print_table(["setting", *depths], rows)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    for label, *cells in lines:
        print(label.ljust(first), *map(str.rjust, cells, others), sep="  ")

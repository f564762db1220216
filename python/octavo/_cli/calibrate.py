"""`octavo calibrate`: KV scales for each layer and head, to pass as --kv-scales."""

import argparse
from pathlib import Path

from tqdm import tqdm

from octavo._cache.scales import write_file
from octavo._cli.flags import MODEL_FLAGS, add_engine_flags, count, engine_options, output_file
from octavo._quality.calibration import calibrate, sample_windows
from octavo._quality.text import Encoder, read_text
from octavo._source import Source

_USUAL_WINDOW = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser, only=MODEL_FLAGS)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text like yours (default: a built-in sample)"
    )
    parser.add_argument(
        "--num-tokens",
        type=count,
        default=8192,
        metavar="N",
        help=f"read at most so many (default: 8192), in windows of {_USUAL_WINDOW} or "
        "--max-model-len",
    )
    parser.add_argument(
        "--output",
        type=output_file,
        default="kv-scales.json",
        metavar="OUT",
        help="default: kv-scales.json",
    )


def run(args: argparse.Namespace) -> int:
    text = read_text(args.text, args.output) if args.text else None
    source = Source(engine_options(args))
    asked = None if args.max_model_len == "auto" else args.max_model_len
    length = min(asked or _USUAL_WINDOW, source.max_model_len)
    if text is None:
        windows = sample_windows(source, min(length, args.num_tokens))
    else:
        windows = Encoder(source).windows(text, length, args.num_tokens)
    progress = tqdm(windows, desc="Calibrating", unit="window", disable=None, leave=False)
    scales = calibrate(source, progress, length)
    tokens = sum(map(len, windows))
    write_file(args.output, scales, model=str(args.model), tokens=tokens)
    print(f"wrote the scales of {len(scales)} layers, from {tokens:,} tokens, to {args.output}")
    print(f"to use them: --kv-cache-dtype fp8 --kv-scales {args.output}")
    return 0

"""Time to first token in conversations that outgrow the cache, with and without the host tier.

Serves a shape with random weights, and saves two results in FOLDER, for `octavo bench plot`. The
defaults suit Llama-3.1-8B: 16 GiB on the device, and conversations of 48.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

from latency_curves import SHAPES, save_model, serve

from octavo import _cli

SERVER_FLAGS = "--quantization fp8 --kv-cache-dtype fp8 --num-gpu-blocks-override 16384"
LOAD_FLAGS = (
    "--num-prompts 32 --turns 3 --input-len 23k --final-input-len 25k --output-len 16 "
    "--max-concurrency 2"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--shape", type=Path, default=SHAPES / "llama-3.1-8b")
    add("--tier", default="52", help="GiB")
    add("--server-flags", type=shlex.split, default=SERVER_FLAGS)
    add("--load-flags", type=shlex.split, default=LOAD_FLAGS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        model = Path(temporary)
        save_model(args.shape, model)
        for label, size in {"without tier": "0", "with tier": args.tier}.items():
            flags = ["--load-format", "dummy", "--kv-offloading-size", size, *args.server_flags]
            result = args.folder / f"{label.replace(' ', '-')}.json"
            with serve(
                model, [*flags, "--served-model-name", args.shape.name], model / "log"
            ) as url:
                status = _cli.main(
                    [
                        *("bench", "serve", "--base-url", url),
                        *("--workload", "agents", "--label", label, "--json", str(result)),
                        *args.load_flags,
                    ]
                )
            if status:
                raise SystemExit(status)


if __name__ == "__main__":
    main()

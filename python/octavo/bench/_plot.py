"""`octavo bench plot`: saved results of `octavo bench serve`, as tables and as one plot."""

import argparse
from pathlib import Path

from octavo.bench._load import plot, results
from octavo.bench._load.tables import table
from octavo.bench._pictures import check_can_draw


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+", metavar="JSON", help="saved with --json")
    parser.add_argument(
        "--plot", type=Path, metavar="OUT", help="a .png, .svg or .pdf; without it, tables alone"
    )


def run(args: argparse.Namespace) -> int:
    loaded = [results.load(path) for path in args.results]
    print("\n\n".join(map(table, loaded)))
    if args.plot:
        check_can_draw(args.plot)
        plot.draw(loaded, args.plot)
    return 0

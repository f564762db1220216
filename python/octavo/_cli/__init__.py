"""The `octavo` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import octavo
from octavo._cli.parser import FlexibleArgumentParser


class _Command(NamedTuple):
    help: str
    target: "str | Mapping[str, _Command]"
    """Subcommands, or a module with `add_arguments(parser)` and `run(args) -> int`."""


_BENCHMARKS = {
    "attention": _Command("time the attention kernels", "octavo.bench.attention"),
    "plot": _Command("lay saved results of `bench serve` over each other", "octavo.bench._plot"),
    "serve": _Command("load an OpenAI-compatible server", "octavo.bench._serve"),
    "throughput": _Command("time generation from random prompts", "octavo.bench.throughput"),
}
_COMMANDS = {
    "generate": _Command("complete prompts, streaming the text", "octavo._cli.generate"),
    "serve": _Command("run an OpenAI-compatible server", "octavo._cli.serve"),
    "run-batch": _Command("answer a file of requests in OpenAI's format", "octavo._cli.run_batch"),
    "eval": _Command("measure what FP8 costs on a model and a text", "octavo._cli.evaluate"),
    "calibrate": _Command("write scales for an FP8 cache", "octavo._cli.calibrate"),
    "bench": _Command("measure speed", _BENCHMARKS),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"octavo: error: {message}; see `{self.prog} --help`\n")


class _CommandParser(_Parser, FlexibleArgumentParser):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _exit_now(signal.SIGINT)
    except BrokenPipeError:
        _exit_now(signal.SIGPIPE)
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        cause = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"octavo: error: {cause}", file=sys.stderr)
        return 1
    return status


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="octavo", description=octavo.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"octavo {octavo.__version__}")
    # The chosen command gets a parser of its own, which lets flags come between prompts.
    target: str | Mapping[str, _Command] = _COMMANDS
    while not isinstance(target, str):
        choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
        for name, command in target.items():
            choices.add_parser(name, help=command.help)
        name = parser.parse_args(argv[:1]).command
        description, target = target[name]
        kind = _CommandParser if isinstance(target, str) else _Parser
        parser = kind(prog=f"{parser.prog} {name}", description=description, allow_abbrev=False)
        argv = argv[1:]

    module = importlib.import_module(target)
    module.add_arguments(parser)
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; those given here win")
    parser.set_defaults(run=module.run)
    return parser.parse_args(argv)


def _exit_now(cause: signal.Signals) -> NoReturn:
    """Exits with a shell's status for the signal. A tidy exit would wait for the running step."""
    if cause == signal.SIGINT:
        print(file=sys.stderr, flush=True)
    os._exit(128 + cause)

"""`octavo run-batch`."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

import uvloop
from tqdm import tqdm

from octavo._cli.answer_flags import add_answer_flags, answer_options
from octavo._cli.flags import add_engine_flags, count, engine_options, output_file
from octavo._model import Model, load_model
from octavo._server.batch.output import Output
from octavo._server.batch.requests import Requests
from octavo._server.batch.results import Results
from octavo._server.batch.runner import Runner
from octavo._server.options import ServerOptions
from octavo._server.service import Service
from octavo._stall import offline_step_timeout

_LEAST_INFLIGHT = 1024
_TRACE_SECONDS = 10
"""Between updates of the progress bar, where stderr is no terminal."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("batch")
    group.add_argument(
        "-i",
        "--input-file",
        type=lambda text: Path(_local(text)).expanduser(),
        required=True,
        metavar="FILE",
        help="requests in OpenAI's batch format, one a line",
    )
    group.add_argument(
        "-o",
        "--output-file",
        type=lambda text: output_file(_local(text)),
        required=True,
        metavar="FILE",
        help="for the results; it is overwritten once the model has loaded",
    )
    group.add_argument(
        "--resume", action="store_true", help="keep the output's successes, and run the other lines"
    )
    group.add_argument(
        "--max-inflight",
        type=count,
        metavar="N",
        help=f"completions kept queued (default: twice --max-num-seqs, at least {_LEAST_INFLIGHT})",
    )
    group.add_argument("--disable-log-stats", action="store_true", help="always so")
    add_answer_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    engine = engine_options(args)
    options = dataclasses.replace(
        answer_options(args, engine),
        refuses_when_full=False,
        max_stored_bytes=0,
        log_requests=False,
        log_stats=False,
        step_timeout=offline_step_timeout(engine),
    )
    inflight = args.max_inflight or max(2 * engine.max_num_seqs, _LEAST_INFLIGHT)
    source, target = args.input_file, args.output_file
    if source.is_file() and target.is_file() and source.samefile(target):
        raise ValueError(f"{target} is the input too; choose another --output-file")
    with _seekable(source) as file, contextlib.closing(Output(target)) as output:
        requests = Requests(file, str(source), options)
        results = Results(requests, output, options.model_names[0], resume=args.resume)
        return uvloop.run(_run_and_exit(load_model(engine), options, requests, results, inflight))


async def _run_and_exit(
    model: Model, options: ServerOptions, requests: Requests, results: Results, inflight: int
) -> NoReturn:
    """A tidy exit would wait for the engine's step, which may have hung."""
    service, signals = Service(model, options), list[signal.Signals]()
    for cause in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(cause, signals.append, cause)
    results.begin()
    try:
        with _progress_bar(results) as bar:
            runner = Runner(service, results, inflight, bar.update)
            await runner.run(requests, lambda: bool(signals))
    except (OSError, RuntimeError) as error:
        _exit(1, f"error: {error}; {_how_to_resume(results)}")
    if results.done < results.total:
        _exit(128 + signals[0], f"interrupted; {_how_to_resume(results)}")
    results.sort()
    model.warn()
    summary = f"{results.total - runner.failures:,} succeeded, {runner.failures:,} failed"
    if runner.first_failure is not None:
        summary += "; the first is line {}: {}".format(*runner.first_failure)
    _exit(0, summary)


def _progress_bar(results: Results) -> "tqdm[NoReturn]":
    return tqdm(
        desc="Running batch",
        total=results.total,
        initial=results.done,
        unit="req",
        miniters=1,
        mininterval=0.1 if sys.stderr.isatty() else _TRACE_SECONDS,
    )


def _how_to_resume(results: Results) -> str:
    return f"{results.done:,} of {results.total:,} results are saved, and --resume runs the rest"


def _exit(status: int, last_words: str) -> NoReturn:
    print("octavo:", *last_words.splitlines(), file=sys.stderr, flush=True)
    os._exit(status)


def _local(text: str) -> str:
    if re.match(r"[a-z][a-z0-9+.-]*://", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError("a URL is not supported; give a local file")
    return text


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """The input is read twice, so a pipe is first copied to a temporary file."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            yield copy

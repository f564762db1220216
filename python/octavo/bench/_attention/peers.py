"""Other libraries' attention, timed by the method of Octavo's own. Needs PyTorch."""

import functools
import importlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from octavo.bench._attention import cudnn, flashinfer
from octavo.bench._attention.problem import Attempt, Problem, Way

_WANTED_CACHE_BYTES = 2**30
_WARM_UP_REPLAYS = 3
_REPLAYS = 20
_WRONG = 0.1
"""An error well past that of FP8 math."""


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    ways: Callable[[Problem], dict[str, Way]]
    """How its users would run a problem, by name."""
    cache_element_bytes: int | None = None
    """If it reads a copy of the cache in another format."""


@dataclass(frozen=True)
class Measurement:
    calls: str
    run_seconds: float
    error: float
    caches: int
    replays: int = _REPLAYS


def find_peers(fast: bool) -> tuple[list[Peer], list[str]]:
    """The peers of `exact` or of `fast` math, and a reason for each that is missing."""
    if not torch.cuda.is_available():
        return [], ["no peer is timed: this PyTorch cannot use the GPU"]
    peers = [Peer("cuDNN", cudnn.version(), cudnn.ways, cache_element_bytes=2)]
    try:
        version = importlib.import_module("flashinfer").__version__
    except (ImportError, OSError, RuntimeError) as error:
        return peers, [f"FlashInfer is not timed: {error}"]
    ways = functools.partial(flashinfer.ways, fp8_math=fast)
    return [Peer("FlashInfer", version, ways), *peers], []


def measure(peer: Peer, problem: Problem) -> tuple[Measurement | None, dict[str, str]]:
    """The fastest way that gives the right result, if any does, and why others did not."""
    measured, failures = [], {}
    for calls, way in peer.ways(problem).items():
        try:
            measurement = _time(calls, way(), problem)
        except Exception as error:  # a peer refuses a shape with whatever exception it likes
            failures[calls] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            continue
        if measurement.error < _WRONG:
            measured.append(measurement)
        else:
            failures[calls] = f"its error is {measurement.error:.0%}"
    return min(measured, key=lambda m: m.run_seconds, default=None), failures


def _time(calls: str, attempt: Attempt, problem: Problem) -> Measurement:
    cache_bytes = sum(tensor.nbytes for tensor in attempt.cache)
    count = min(max(-(-_WANTED_CACHE_BYTES // cache_bytes), 4), 32)
    caches = [[tensor.clone() for tensor in attempt.cache] for _ in range(count)]
    attempt.run(caches[0])  # whatever compiles or plans at first use does so now
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for cache in caches:
            attempt.run(cache)

    for _ in range(_WARM_UP_REPLAYS):
        graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
    error = problem.error_of(attempt.output())
    return Measurement(calls, milliseconds / 1e3 / count, error, count)

"""Other libraries' attention, timed by the method of Octavo's own. Needs PyTorch."""

import functools
import importlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from octavo.bench._attention import cudnn, flashinfer
from octavo.bench._attention.problem import Attempt, Problem

_WANTED_CACHE_BYTES = 2**30
_WARM_UP_REPLAYS = 3
_REPLAYS = 20


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    attempts: Callable[[Problem], list[Attempt]]
    """The ways in which its users would run a problem. The fastest counts."""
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
    peers = [Peer("cuDNN", cudnn.version(), cudnn.attempts, cache_element_bytes=2)]
    try:
        version = importlib.import_module("flashinfer").__version__
    except (ImportError, OSError, RuntimeError) as error:
        return peers, [f"FlashInfer is not timed: {error}"]
    attempts = functools.partial(flashinfer.attempts, fp8_math=fast)
    return [Peer("FlashInfer", version, attempts), *peers], []


def measure(peer: Peer, problem: Problem) -> Measurement:
    return min((_time(a, problem) for a in peer.attempts(problem)), key=lambda m: m.run_seconds)


def _time(attempt: Attempt, problem: Problem) -> Measurement:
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
    return Measurement(attempt.calls, milliseconds / 1e3 / count, error, count)

"""`octavo bench attention`: the time and the error of one attention call, for each workload."""

import argparse
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from octavo import __version__
from octavo._core import bench as native
from octavo._device import choose_device
from octavo._files import write_whole
from octavo.bench._attention.workloads import BUILT_IN, Workload, draw_workloads, read_workloads
from octavo.bench._pictures import check_can_draw

__all__ = ["add_arguments", "run"]

_REPORT_VERSION = 1
_CACHE_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16")
_COLUMNS = f"{'time (us)':>12}{'TB/s':>10}{'TFLOP/s':>10}{'error':>8}{'plan (us)':>11}{'runs':>9}"
_LEGEND = """\
time   one call without planning: the median replay, divided by the caches it runs over
error  relative L2 against the reference kernels, on a seeded sample of query tokens
runs   caches x replays; after a peer's, its time over Octavo's and the calls that were fastest"""

_PeerTimer = Callable[[Workload], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--workloads", type=Path, metavar="FILE", help="JSON workloads, not the built-in")
    instead("--sweep", type=_size, metavar="N", help="N seeded random workloads, not the built-in")
    add("--json", type=Path, metavar="OUT", help="also write the results to this file")
    add("--plot", type=Path, metavar="OUT", help="chart the peers' times: .png, .svg or .pdf")
    add("--no-peers", action="store_true", help="on a GPU, leave out FlashInfer and cuDNN")
    add("--only", nargs="+", metavar="NAME", help="workloads to run; 'decode-*' is a pattern")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto")
    add("--kv-cache-dtype", choices=_CACHE_DTYPES, default="fp8", help="default: fp8 (e4m3)")
    add("--math", choices=("exact", "fast"), default="exact", help="default: exact")
    add("--planner", choices=("host", "device"), default="host", help="default: host")
    add("--head-dim", type=_size, default=128, metavar="N", help="head size (default: 128)")
    add("--page-size", type=_size, default=16, metavar="N", help="tokens a page (default: 16)")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a workload's output is not finite, and 0 otherwise."""
    workloads = _select(_workloads(args), args.only)
    cuda = choose_device(args.device) == "cuda"
    report: dict[str, Any] = {
        "version": _REPORT_VERSION,
        "octavo": __version__,
        "device": native.device_name(cuda),
        "kv_cache_dtype": "fp8_e4m3" if args.kv_cache_dtype == "fp8" else args.kv_cache_dtype,
        "math": args.math,
        "planner": args.planner,
        "head_dim": args.head_dim,
        "page_size": args.page_size,
        "peers": {},
        "results": [],
    }
    timers = _find_peers(report) if cuda and not args.no_peers else {}
    if args.plot:
        check_can_draw(args.plot)
        if not timers:
            raise ValueError("bench: --plot compares peers, which need a GPU and PyTorch")
    _save(report, args.json)  # a path that cannot be written fails before the wait

    width = max(len("  FlashInfer"), *(len(workload.name) for workload in workloads))
    for workload in workloads:
        result = _measure(workload, report, cuda)
        if not report["results"]:
            print(f"{_title(report, result)}\n\n{'workload':<{width}}{_COLUMNS}")
        print(f"{workload.name:<{width}}{_format(result)}", flush=True)
        for name, timer in timers.items():
            theirs = result["peers"][name] = timer(workload)
            print(f"{'  ' + name:<{width}}{_format_peer(theirs, result)}", flush=True)
        report["results"].append(result)
        _save(report, args.json)  # an interrupted run keeps what it measured
    print(f"\n{_LEGEND}")
    if args.plot:
        from octavo.bench._attention import chart

        chart.draw(report, args.plot)
    return int(any(result["error"] is None for result in report["results"]))


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^20")
    return int(text)


def _workloads(args: argparse.Namespace) -> Sequence[Workload]:
    if args.sweep:
        return draw_workloads(args.sweep)
    return read_workloads(args.workloads) if args.workloads else BUILT_IN


def _select(workloads: Sequence[Workload], patterns: list[str] | None) -> Sequence[Workload]:
    if patterns is None:
        return workloads
    for pattern in patterns:
        if not any(fnmatchcase(workload.name, pattern) for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            raise ValueError(f"bench: no workload matches {pattern!r}; there are {names}")
    return [w for w in workloads if any(fnmatchcase(w.name, pattern) for pattern in patterns)]


def _find_peers(report: dict[str, Any]) -> dict[str, _PeerTimer]:
    """Enters their versions in the report, and says why any is missing."""
    try:
        from octavo.bench._attention import peers, problem
    except ImportError as error:
        print(f"octavo: no peer is timed: {error}", file=sys.stderr)
        return {}

    def timer(peer: peers.Peer, workload: Workload) -> dict[str, Any]:
        cache = report["kv_cache_dtype"], report["head_dim"], report["page_size"]
        measured, failures = peers.measure(peer, problem.Problem(workload, *cache, device="cuda"))
        if measured is None:
            return {"failures": failures}
        figures = _figures(workload, report, measured, peer.cache_element_bytes)
        return {"calls": measured.calls, **figures, "failures": failures}

    found, reasons = peers.find_peers(fast=report["math"] == "fast")
    for reason in reasons:
        print(f"octavo: {reason}", file=sys.stderr)
    report["peers"] = {peer.name: peer.version for peer in found}
    return {peer.name: functools.partial(timer, peer) for peer in found}


def _measure(workload: Workload, report: dict[str, Any], cuda: bool) -> dict[str, Any]:
    measured = native.measure_attention(
        workload.requests,
        workload.heads,
        workload.kv_heads,
        report["head_dim"],
        report["page_size"],
        report["kv_cache_dtype"],
        fast=report["math"] == "fast",
        cuda=cuda,
        device_plan=report["planner"] == "device",
    )
    return {
        "name": workload.name,
        "heads": [workload.heads, workload.kv_heads],
        "requests": workload.requests,
        "kernels": measured.kernels,
        "plan": measured.plan,
        "plan_us": measured.plan_seconds * 1e6,
        **_figures(workload, report, measured),
        "error_tokens": measured.error_tokens,
        "peers": {},
    }


def _figures(
    workload: Workload, report: dict[str, Any], measured: Any, element_bytes: int | None = None
) -> dict[str, Any]:
    """`element_bytes` is for a peer that reads a cache of its own format."""
    element_bytes = element_bytes or (1 if report["kv_cache_dtype"].startswith("fp8") else 2)
    seconds = measured.run_seconds
    return {
        "time_us": seconds * 1e6,
        "tb_per_s": workload.bytes_moved(report["head_dim"], element_bytes) / seconds / 1e12,
        "tflop_per_s": workload.flops(report["head_dim"]) / seconds / 1e12,
        "error": measured.error if math.isfinite(measured.error) else None,
        "caches": measured.caches,
        "replays": measured.replays,
    }


def _title(report: dict[str, Any], result: dict[str, Any]) -> str:
    peers = "".join(f"; {name} {version}" for name, version in report["peers"].items())
    planner = "; planned on the device" if report["planner"] == "device" else ""
    return (
        f"{report['device']}; {result['kernels']} kernels; {report['kv_cache_dtype']} cache, "
        f"head size {report['head_dim']}, {report['page_size']}-token pages{planner}{peers}"
    )


def _format(result: dict[str, Any]) -> str:
    error = "NaN" if result["error"] is None else f"{result['error']:.2%}"
    plan = f"{result['plan_us']:.1f}" if "plan_us" in result else ""
    runs = f"{result['caches']} x {result['replays']}"
    return (
        f"{result['time_us']:>12.1f}{result['tb_per_s']:>#10.3g}{result['tflop_per_s']:>#10.4g}"
        f"{error:>8}{plan:>11}{runs:>9}"
    )


def _format_peer(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    lines = [f"    {calls} failed: {why}" for calls, why in theirs["failures"].items()]
    if "calls" not in theirs:
        return "\n".join(["", *lines])
    ratio = theirs["time_us"] / ours["time_us"]
    return "\n".join([f"{_format(theirs)}  {ratio:.2f}x, {theirs['calls']}", *lines])


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        write_whole(path, json.dumps(report, indent=2) + "\n")

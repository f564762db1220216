"""The batches that `octavo bench attention` times: built in, drawn at random, or from a file."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FILE_VERSION = 1


class Requests(NamedTuple):
    """`copies` equal causal requests, whose query tokens are the last of their `kv_tokens`."""

    copies: int
    query_tokens: int
    kv_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[Requests, ...]
    heads: int = 32
    kv_heads: int = 8

    def bytes_moved(self, head_dim: int, cache_element_bytes: int) -> int:
        """Every key and value read once, and the 16-bit queries and outputs."""
        keys = sum(r.copies * r.kv_tokens for r in self.requests)
        queries = sum(r.copies * r.query_tokens for r in self.requests)
        return (
            2 * head_dim * (keys * self.kv_heads * cache_element_bytes + queries * self.heads * 2)
        )

    def flops(self, head_dim: int) -> int:
        """Both products, over the pairs of query and key that the causal mask leaves."""
        pairs = sum(copies * (q * kv - q * (q - 1) // 2) for copies, q, kv in self.requests)
        return 4 * head_dim * self.heads * pairs


def _decodes(copies: int, kv_tokens: int) -> Requests:
    return Requests(copies, 1, kv_tokens)


def _chunk(query_tokens: int, kv_tokens: int) -> Requests:
    return Requests(1, query_tokens, kv_tokens)


_K = 1024

BUILT_IN = (
    Workload("decode-1x4k", (_decodes(1, 4 * _K),)),
    Workload("decode-1x64k", (_decodes(1, 64 * _K),)),
    Workload("decode-64x4k", (_decodes(64, 4 * _K),)),
    Workload("decode-256x1k", (_decodes(256, _K),)),
    Workload("decode-skewed", (_decodes(120, 500), _decodes(7, 8000), _decodes(1, 65000))),
    Workload("decode-70b", (_decodes(32, 8 * _K),), heads=64),
    Workload("verify-64x4k", (Requests(64, 4, 4 * _K),)),
    Workload("chunk-512@4k", (_chunk(512, 4 * _K),)),
    Workload("chunk-512@32k", (_chunk(512, 32 * _K),)),
    Workload("chunk-2048@16k", (_chunk(2048, 16 * _K),)),
    Workload("prefill-8k", (_chunk(8 * _K, 8 * _K),)),
    Workload("prefill-16x512", (Requests(16, 512, 512),)),
    Workload("mixed-sonnet", (_decodes(48, 640), _chunk(464, 550))),
    Workload("mixed-13b-tp2", (_decodes(48, 640), _chunk(464, 550)), heads=20, kv_heads=20),
    Workload("mixed-chat", (_decodes(128, 2 * _K), _chunk(896, 4 * _K))),
    Workload("mixed-rag", (_decodes(32, 8 * _K), _chunk(2016, 8 * _K))),
    Workload("mixed-long", (_decodes(64, 16 * _K), _chunk(1024, 16 * _K))),
)


def draw_workloads(count: int) -> tuple[Workload, ...]:
    """Decodes, chunks and mixes of both in turn, over head counts that real models have."""
    draw = random.Random(0)
    shapes = ((32, 8), (64, 8), (40, 8), (28, 4), (8, 1), (24, 8), (32, 32), (14, 2))

    def size(least: int, most: int) -> int:
        return round(least * math.pow(most / least, draw.random()))

    def decodes() -> list[Requests]:
        tokens = draw.choice((1, 1, 1, 3))
        lengths = (size(300, 30_000) for _ in range(3))
        return [Requests(math.ceil(size(15_000, 80_000) / n), tokens, n) for n in lengths]

    def chunks() -> list[Requests]:
        lengths = (size(100, 3000) for _ in range(draw.randint(1, 3)))
        return [_chunk(n, n + size(500, 16_000)) for n in lengths]

    kinds = (("decodes", [decodes]), ("chunks", [chunks]), ("mixed", [decodes, chunks]))
    workloads = []
    for number in range(count):
        kind, parts = kinds[number % len(kinds)]
        heads, kv_heads = draw.choice(shapes)
        requests = tuple(row for part in parts for row in part())
        workloads.append(Workload(f"{number}-{kind}-{heads}/{kv_heads}", requests, heads, kv_heads))
    return tuple(workloads)


def read_workloads(path: Path) -> tuple[Workload, ...]:
    """Raises a ValueError that names the file and the entry at fault."""
    try:
        # From bytes, json detects UTF-16 and a byte-order mark.
        return _parse_file(json.loads(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"bench: cannot read {path}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"bench: {path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"bench: {path}: {error}") from None


def _parse_file(document: Any) -> tuple[Workload, ...]:
    _check_keys(document, "the file", required=("workloads",), optional=("about", "version"))
    version = document.get("version", FILE_VERSION)
    if version != FILE_VERSION:
        raise ValueError(f"it has version {version!r}, but this Octavo reads {FILE_VERSION}")
    entries = document["workloads"]
    if not isinstance(entries, list) or not entries:
        raise ValueError("'workloads' must be a list of at least one workload")
    workloads: dict[str, Workload] = {}
    for number, entry in enumerate(entries, start=1):
        workload = _parse_workload(entry, number)
        if workloads.setdefault(workload.name, workload) is not workload:
            raise ValueError(f"two workloads are named {workload.name!r}")
    return tuple(workloads.values())


def _parse_workload(entry: Any, number: int) -> Workload:
    _check_keys(entry, f"workload {number}", required=("name", "heads", "requests"))
    name = entry["name"]
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"the name of workload {number} must be a string that is not empty")
    where = f"workload {name!r}"
    heads, kv_heads = _counts(entry["heads"], f"'heads' of {where}", ("query_heads", "kv_heads"))
    if heads % kv_heads:
        raise ValueError(f"{where} has {heads} query heads, not a multiple of {kv_heads} KV heads")
    if not isinstance(entry["requests"], list) or not entry["requests"]:
        raise ValueError(f"'requests' of {where} must be a list of at least one row")
    requests = tuple(
        Requests(*_counts(row, f"each request of {where}", ("count", "query_tokens", "kv_tokens")))
        for row in entry["requests"]
    )
    for row in requests:
        if row.query_tokens > row.kv_tokens:
            raise ValueError(f"{where} has {list(row)}, but kv_tokens includes the query tokens")
    return Workload(name, requests, heads, kv_heads)


def _check_keys(
    value: Any, what: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object with {', '.join(map(repr, required))}")
    for key in value:
        if key not in required + optional:
            known = ", ".join(map(repr, required + optional))
            raise ValueError(f"{what} has the unknown key {key!r}; the keys are {known}")
    for key in required:
        if key not in value:
            raise ValueError(f"{what} has no {key!r}")


def _counts(value: Any, what: str, names: tuple[str, ...]) -> list[int]:
    def is_count(number: Any) -> bool:
        return type(number) in (int, float) and 1 <= number <= 2**30 and number == int(number)

    if not isinstance(value, list) or len(value) != len(names) or not all(map(is_count, value)):
        raise ValueError(
            f"{what} must be [{', '.join(names)}], whole numbers from 1 to 2^30, "
            f"but is {json.dumps(value)[:60]}"
        )
    return [int(number) for number in value]

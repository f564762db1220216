"""Metrics as plain values, for a program that reads its own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import prometheus_client


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each place among a decode's drafts."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """By upper bound, the last of which is `+Inf`: how many values were no larger."""


def snapshot(families: Iterable[prometheus_client.Metric]) -> Iterator[Metric]:
    for family in families:
        if family.type == "histogram":
            *buckets, count, total = family.samples
            by_bound = {bucket.labels["le"]: int(bucket.value) for bucket in buckets}
            yield Histogram(family.name, total.labels, int(count.value), total.value, by_bound)
        elif family.name.endswith("_per_pos"):
            labels = {k: v for k, v in family.samples[0].labels.items() if k != "position"}
            yield Vector(family.name, labels, [int(sample.value) for sample in family.samples])
        elif family.type == "counter":
            yield from (Counter(family.name, s.labels, int(s.value)) for s in family.samples)
        else:
            yield from (Gauge(family.name, s.labels, s.value) for s in family.samples)

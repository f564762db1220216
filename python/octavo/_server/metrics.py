"""Load, cache use and latency: for Prometheus under vLLM's names, and for the log."""

import bisect
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from octavo._core import engine as native
from octavo._server.log import dropped_lines

_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)


class Durations:
    """A histogram of seconds. The library's takes two locks a value, too slow for every token."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def family(self, name: str, meaning: str, labels: Mapping[str, str]) -> Metric:
        family = HistogramMetricFamily(name, meaning, labels=list(labels))
        bounds = [*map(str, _BOUNDS), "+Inf"]
        buckets = zip(bounds, itertools.accumulate(self._counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family


class Merged(Collector):
    """What several `Metrics` with different labels have collected."""

    def __init__(self, collections: Iterable[Iterable[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for family in itertools.chain.from_iterable(collections):
            if (first := self._families.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


class Metrics(Collector):
    """For the event loop's thread alone."""

    def __init__(self, engine: native.Engine, labels: Mapping[str, str]) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.queue_time = Durations()
        self.first_token = Durations()
        self.between_tokens = Durations()
        self.end_to_end = Durations()

        self._engine = engine
        self._labels = labels
        self._last_report = (time.monotonic(), 0, 0)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def report(self) -> str | None:
        """A line about the time since the last call, or None if nothing happened in it."""
        then, prompt_tokens, generation_tokens = self._last_report
        now, stats = time.monotonic(), self._engine.stats()
        self._last_report = (now, self.prompt_tokens, self.generation_tokens)
        if self.generation_tokens == generation_tokens and not stats.running + stats.waiting:
            return None
        return (
            f"load: {stats.running} running, {stats.waiting} waiting; "
            f"{(self.prompt_tokens - prompt_tokens) / (now - then):,.0f} prompt and "
            f"{(self.generation_tokens - generation_tokens) / (now - then):,.0f} output tokens/s; "
            f"cache {self._cache_use(stats):.1%} held, "
            f"{stats.prefix_hits / max(stats.prefix_queries, 1):.1%} prefix hits, "
            f"{stats.preemptions} preemptions"
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        names, values = list(self._labels), list(self._labels.values())
        for name, meaning, level in (
            ("num_requests_running", "Completions that hold pages.", stats.running),
            ("num_requests_waiting", "Completions that wait for room.", stats.waiting),
            ("kv_cache_usage_perc", "The share of pages held, 0 to 1.", self._cache_use(stats)),
            ("gpu_cache_usage_perc", "The same, by its older name.", self._cache_use(stats)),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=names)
            gauge.add_metric(values, level)
            yield gauge
        for name, meaning, total in (
            ("prompt_tokens", "Prompt tokens, once for each completion.", self.prompt_tokens),
            ("generation_tokens", "Generated tokens.", self.generation_tokens),
            ("num_preemptions", "Times that a completion lost its pages.", stats.preemptions),
            ("prefix_cache_queries", "Tokens sought in the prefix cache.", stats.prefix_queries),
            ("prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_hits),
        ):
            counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=names)
            counter.add_metric(values, total)
            yield counter
        for name, meaning, durations in (
            ("request_queue_time", "From the engine's queue to the first chunk.", self.queue_time),
            ("time_to_first_token", "From arrival to the first token.", self.first_token),
            ("inter_token_latency", "From one token to the next.", self.between_tokens),
            ("e2e_request_latency", "From arrival to the last token.", self.end_to_end),
        ):
            yield durations.family(f"vllm:{name}_seconds", meaning, self._labels)

        endings = CounterMetricFamily(
            "vllm:request_success", "Ended completions.", labels=(*names, "finished_reason")
        )
        for reason, total in self.endings.items():
            endings.add_metric([*values, reason], total)
        yield endings

        dropped = CounterMetricFamily(
            "octavo:dropped_log_lines", "Lines that stderr did not take.", labels=names
        )
        dropped.add_metric(values, dropped_lines())
        yield dropped

    def _cache_use(self, stats: native.Stats) -> float:
        return stats.held_pages / self._engine.info().num_pages

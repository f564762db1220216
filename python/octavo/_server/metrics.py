"""Load, cache use and latency: for Prometheus under vLLM's names, and for the log."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo._core import engine as native
from octavo._server.histograms import Histograms
from octavo._server.log import dropped_lines
from octavo._server.protocol.errors import REASONS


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

    def __init__(
        self, engine: native.Engine, max_model_len: int, labels: Mapping[str, str]
    ) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        # Each starts at 0, since Prometheus sees no increase in a series' first value.
        self.errors = Counter({(status, each): 0 for status in REASONS for each in REASONS[status]})
        self.histograms = Histograms(max_model_len)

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
            yield self._counter(f"vllm:{name}", meaning, [], {(): total})
        for histogram in vars(self.histograms).values():
            yield histogram.family(self._labels)
        yield self._counter(
            "vllm:request_success",
            "Ended completions.",
            ["finished_reason"],
            {(reason,): total for reason, total in self.endings.items()},
        )
        yield self._counter(
            "vllm:admission_rejections",
            "Requests that were refused for --max-queue-len.",
            ["reason"],
            {("max_num_queued_reqs",): self.errors[503, "queue_full"]},
        )
        yield self._counter(
            "octavo:request_errors",
            "Requests that were refused, or that failed.",
            ["status", "reason"],
            {(str(status), reason): total for (status, reason), total in self.errors.items()},
        )
        dropped = {(): dropped_lines()}
        yield self._counter(
            "octavo:dropped_log_lines", "Lines that stderr did not take.", [], dropped
        )

    def _counter(
        self, name: str, meaning: str, labels: list[str], totals: Mapping[Any, int]
    ) -> Metric:
        """`totals` are by a tuple of values for `labels`."""
        counter = CounterMetricFamily(name, meaning, labels=[*self._labels, *labels])
        for values, total in totals.items():
            counter.add_metric([*self._labels.values(), *values], total)
        return counter

    def _cache_use(self, stats: native.Stats) -> float:
        return stats.held_pages / self._engine.info().num_pages

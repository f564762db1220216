"""The engine's metrics and the server's own: for Prometheus, and for the log."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from octavo._core import engine as native
from octavo._metrics.engine import EngineMetrics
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


class Metrics(EngineMetrics, Collector):
    """For the event loop's thread alone."""

    def __init__(
        self, engine: native.Engine, max_model_len: int, labels: Mapping[str, str]
    ) -> None:
        super().__init__(engine, max_model_len, labels)
        # Each starts at 0, since Prometheus sees no increase in a series' first value.
        self.errors = Counter({(status, each): 0 for status in REASONS for each in REASONS[status]})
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
        self._last_report = (now, self._prompt_tokens, self._generation_tokens)
        if self._generation_tokens == generation_tokens and not stats.running + stats.waiting:
            return None
        queries = max(stats.prefix_queries, 1)
        from_host = f"{stats.host_hits / queries:.1%} host hits, " if stats.host_queries else ""
        return (
            f"load: {stats.running} running, {stats.waiting} waiting; "
            f"{(self._prompt_tokens - prompt_tokens) / (now - then):,.0f} prompt and "
            f"{(self._generation_tokens - generation_tokens) / (now - then):,.0f} output tokens/s; "
            f"cache {self._cache_use(stats):.1%} held, "
            f"{stats.prefix_hits / queries:.1%} prefix hits, {from_host}"
            f"{stats.preemptions} preemptions"
        )

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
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
        yield self._counter(
            "octavo:dropped_log_lines", "Lines that stderr did not take.", [], {(): dropped_lines()}
        )

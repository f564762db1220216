"""What can be counted about an engine and its completions, with or without a server."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from octavo._core import engine as native
from octavo._metrics.histograms import Histograms
from octavo._requests.completion import Completion
from octavo._requests.request import Request

_ENGINE_TOTALS = {
    "preemptions": ("num_preemptions", "Times that a completion lost its pages."),
    "prefix_queries": ("prefix_cache_queries", "Tokens sought in the prefix cache."),
    "prefix_hits": ("prefix_cache_hits", "Tokens found in the prefix cache, on the device."),
    "host_queries": ("external_prefix_cache_queries", "Tokens sought in the host tier."),
    "host_hits": ("external_prefix_cache_hits", "Tokens found in the host tier."),
}
"""By field of the engine's statistics: a name and a meaning."""
_DRAFT_TOTALS = {
    "drafted_decodes": ("spec_decode_num_drafts", "Decodes that verified any drafts."),
    "drafts": ("spec_decode_num_draft_tokens", "Drafts that were verified."),
}
"""The same, for an engine that speculates."""


@dataclass(slots=True)
class Timeline:
    """A running completion. Its times are by `time.monotonic`."""

    request: Request
    completion: Completion
    arrival: float
    submitted: float
    first_token_time: float = 0.0
    last_token_time: float | None = None


class EngineMetrics:
    """One thread at a time counts."""

    def __init__(
        self, engine: native.Engine, max_model_len: int, labels: Mapping[str, str]
    ) -> None:
        self._prompt_tokens = 0
        self._generation_tokens = 0
        self._endings = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._histograms = Histograms(max_model_len)
        self._engine = engine
        self._earlier_totals = dict.fromkeys(_ENGINE_TOTALS | _DRAFT_TOTALS, 0)
        self._earlier_accepted = [0] * engine.info().max_drafts
        self._labels = labels

    def move_to(self, engine: native.Engine) -> None:
        """The counters go on from where the last engine left them."""
        self._earlier_totals = self._totals(self._engine.stats())
        self._earlier_accepted = self._accepted(self._engine.stats())
        self._engine = engine

    def count_token(self, timeline: Timeline, event: native.Event, now: float) -> None:
        self._generation_tokens += 1
        histograms = self._histograms
        if timeline.last_token_time is None:
            timeline.first_token_time = now
            self._prompt_tokens += len(timeline.request.prompt.token_ids)
            histograms.queue.observe(event.queue_seconds)
            histograms.prefill.observe(now - timeline.submitted - event.queue_seconds)
            histograms.ttft.observe(now - timeline.arrival)
        else:
            histograms.itl.observe(now - timeline.last_token_time)
        timeline.last_token_time = now

    def count_end(self, timeline: Timeline, now: float) -> None:
        histograms, tokens = self._histograms, len(timeline.completion.token_ids)
        self._endings[timeline.completion.finish_reason or "error"] += 1
        histograms.e2e.observe(now - timeline.arrival)
        histograms.prompt.observe(len(timeline.request.prompt.token_ids))
        histograms.output.observe(tokens)
        if timeline.last_token_time is not None:
            decode_time = timeline.last_token_time - timeline.first_token_time
            histograms.decode.observe(decode_time)
            histograms.tpot.observe(decode_time / max(tokens - 1, 1))
        siblings = timeline.request.completions.values()
        if all(each.finish_reason for each in reversed(siblings)):  # The last tend to end last.
            histograms.longest_output.observe(max(len(each.token_ids) for each in siblings))

    def count_aborts(self, completions: int) -> None:
        self._endings["abort"] += completions

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        totals = self._totals(stats)
        for name, meaning, level in (
            ("num_requests_running", "Completions that hold pages.", stats.running),
            ("num_requests_waiting", "Completions that wait for room.", stats.waiting),
            ("kv_cache_usage_perc", "The share of the cache held, 0 to 1.", self._cache_use(stats)),
            ("gpu_cache_usage_perc", "The same, by its older name.", self._cache_use(stats)),
        ):
            yield self._gauge(f"vllm:{name}", meaning, level)
        if host_pages := self._engine.info().num_host_pages:
            meaning = "The share of the host tier held, 0 to 1."
            yield self._gauge(
                "octavo:host_cache_usage_perc", meaning, stats.held_host_pages / host_pages
            )
        for name, meaning, total in (
            ("prompt_tokens", "Prompt tokens, once for each completion.", self._prompt_tokens),
            ("generation_tokens", "Generated tokens.", self._generation_tokens),
            *((*words, totals[field]) for field, words in _ENGINE_TOTALS.items()),
        ):
            yield self._counter(f"vllm:{name}", meaning, [], {(): total})
        if accepted := self._accepted(stats):
            yield from self._drafts(totals, accepted)
        for histogram in vars(self._histograms).values():
            yield histogram.family(self._labels)
        yield self._counter(
            "vllm:request_success",
            "Ended completions.",
            ["finished_reason"],
            {(reason,): total for reason, total in self._endings.items()},
        )

    def _drafts(self, totals: Mapping[str, int], accepted: list[int]) -> Iterator[Metric]:
        for field, (name, meaning) in _DRAFT_TOTALS.items():
            yield self._counter(f"vllm:{name}", meaning, [], {(): totals[field]})
        name = "vllm:spec_decode_num_accepted_tokens"
        yield self._counter(name, "Drafts that were accepted.", [], {(): sum(accepted)})
        by_place: dict[tuple[str, ...], int] = {(str(i),): n for i, n in enumerate(accepted)}
        meaning = "The same, by their place among their decode's."
        yield self._counter(f"{name}_per_pos", meaning, ["position"], by_place)

    def _gauge(self, name: str, meaning: str, level: float) -> Metric:
        gauge = GaugeMetricFamily(name, meaning, labels=list(self._labels))
        gauge.add_metric(list(self._labels.values()), level)
        return gauge

    def _counter(
        self, name: str, meaning: str, labels: list[str], totals: Mapping[tuple[str, ...], int]
    ) -> Metric:
        """`totals` are by a tuple of values for `labels`."""
        counter = CounterMetricFamily(name, meaning, labels=[*self._labels, *labels])
        for values, total in totals.items():
            counter.add_metric([*self._labels.values(), *values], total)
        return counter

    def _totals(self, stats: native.Stats) -> dict[str, int]:
        return {name: total + getattr(stats, name) for name, total in self._earlier_totals.items()}

    def _accepted(self, stats: native.Stats) -> list[int]:
        return [total + stats.accepted_drafts[i] for i, total in enumerate(self._earlier_accepted)]

    def _cache_use(self, stats: native.Stats) -> float:
        return stats.held_pages / self._engine.info().num_pages

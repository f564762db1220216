"""The histograms of latency and length, under vLLM's names."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)


class Histogram:
    """The library's takes two locks a value, too slow for every token."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> None:
        self._name = f"vllm:{name}"
        self._meaning = meaning
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, labels: Mapping[str, str]) -> Metric:
        family = HistogramMetricFamily(self._name, self._meaning, labels=list(labels))
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        buckets = zip(bounds, itertools.accumulate(self._counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family


class Histograms:
    def __init__(self, max_model_len: int) -> None:
        self.queue = Histogram("request_queue_time_seconds", "From submission to the first chunk.")
        self.prefill = Histogram("request_prefill_time_seconds", "From first chunk to first token.")
        self.decode = Histogram("request_decode_time_seconds", "From the first token to the last.")
        self.ttft = Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.itl = Histogram("inter_token_latency_seconds", "From one token to the next.")
        self.tpot = Histogram("request_time_per_output_token_seconds", "A completion's mean ITL.")
        self.e2e = Histogram("e2e_request_latency_seconds", "From arrival to the last token.")

        counts = _token_counts(max_model_len)
        self.prompt = Histogram("request_prompt_tokens", "A completion's prompt tokens.", counts)
        self.output = Histogram("request_generation_tokens", "A completion's own tokens.", counts)
        self.longest_output = Histogram(
            "request_max_num_generation_tokens", "Tokens of a prompt's longest completion.", counts
        )


def _token_counts(most: int) -> list[int]:
    """1, 2, 5, 10, 20, 50 and so on, up to `most`."""
    counts = (digit * 10**power for power in range(len(str(most))) for digit in (1, 2, 5))
    return [count for count in counts if count <= most]

"""From the timings of requests to the figures of one level of load."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from octavo.bench._load.client import Timing
from octavo.bench._load.results import Conversations, Point, Spread, Turns

# Each gives one request's values, in seconds.
LATENCIES: Mapping[str, Callable[[Timing], list[float]]] = {
    "ttft": lambda t: [t.arrivals[0] - t.sent],
    "itl": lambda t: [later - earlier for earlier, later in itertools.pairwise(t.arrivals)],
    "tpot": lambda t: (
        [(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1)] if t.output_tokens > 1 else []
    ),
    "e2el": lambda t: [t.arrivals[-1] - t.sent],
}


def summarise(
    timings: Sequence[Timing], rate: float, concurrency: int | None, objectives: Mapping[str, float]
) -> Point:
    """`objectives` are in milliseconds. Disturbances count towards throughput, and nothing else."""
    done = [timing for timing in timings if timing.error is None]
    steady = [timing for timing in done if not timing.ask.is_disturbance]
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    input_tokens = sum(timing.input_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    return Point(
        request_rate=None if math.isinf(rate) else rate,
        max_concurrency=concurrency,
        completed=len(done),
        failed=len(timings) - len(done),
        first_error=next((timing.error for timing in timings if timing.error), None),
        seconds=seconds,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        total_tokens_per_second=(input_tokens + output_tokens) / seconds,
        goodput=sum(_meets(timing, objectives) for timing in steady) / seconds,
        ttft=_spread("ttft", steady),
        itl=_spread("itl", steady),
        tpot=_spread("tpot", steady),
        e2el=_spread("e2el", steady),
        disturbance_ttft=_spread("ttft", (timing for timing in done if timing.ask.is_disturbance)),
        conversations=_conversations(done, 1 + max(len(t.ask.follow_ups) for t in timings)),
    )


def _conversations(done: Sequence[Timing], turns: int) -> Conversations | None:
    if turns == 1:
        return None
    by_turn: list[list[Timing]] = [[] for _ in range(turns)]
    for timing in done:
        by_turn[timing.turn].append(timing)
    return Conversations(list(map(_turns, by_turn)), _turns([t for t in done if t.turn > 0]))


def _turns(timings: Sequence[Timing]) -> Turns:
    """Some servers count cached tokens only when there are any."""
    tokens = sum(timing.input_tokens for timing in timings)
    cached = [timing.cached_tokens for timing in timings if timing.cached_tokens is not None]
    return Turns(
        completed=len(timings),
        input_tokens=tokens,
        cached_percent=100 * sum(cached) / tokens if cached and tokens else None,
        ttft=_spread("ttft", timings),
    )


def _meets(timing: Timing, objectives: Mapping[str, float]) -> bool:
    return all(
        1000 * seconds <= limit
        for name, limit in objectives.items()
        for seconds in LATENCIES[name](timing)
    )


def _spread(name: str, timings: Iterable[Timing]) -> Spread | None:
    values = [1000 * seconds for timing in timings for seconds in LATENCIES[name](timing)]
    if not values:
        return None
    p99 = statistics.quantiles(values, n=100, method="inclusive")[98] if values[1:] else values[0]
    return Spread(statistics.fmean(values), statistics.median(values), p99, max(values))

"""Confidence intervals for a mean over tokens, which are not independent of their neighbours.

The tokens are summed in long blocks, and the spread of the blocks gives a t interval. A few blocks
can agree by chance, so the interval is never narrower than that of independent tokens.
"""

import bisect
import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
_CRITICAL_Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_FEWEST_BLOCKS = 4
_SHORTEST_BLOCK = 256
FEWEST_TOKENS = _FEWEST_BLOCKS * _SHORTEST_BLOCK
# More blocks would narrow the interval little, and longer ones are more nearly independent.
_MOST_BLOCKS = 32
_MOST_BLOCKS_INSIDE_WINDOWS = 8
# A distance of so many standard errors is told from zero four times in five.
_CLEAR_DISTANCE = 2.9
# A forecast of more than so many times the text only says that the distance is about zero.
_FURTHEST_FORECAST = 100


@dataclass(frozen=True)
class Mean:
    """With too few blocks, the error and the interval are infinite."""

    value: float
    standard_error: float
    low: float
    high: float
    tokens: int

    def tokens_to_tell_from(self, other: float) -> int | None:
        """About how many tokens in all would put `other` outside the interval, if `value` holds."""
        distance, clear = abs(self.value - other), _CLEAR_DISTANCE * self.standard_error
        if clear >= distance * math.sqrt(_FURTHEST_FORECAST):
            return None
        tokens = self.tokens * max(2, (clear / distance) ** 2)
        return int(float(f"{tokens:.2g}"))


class Blocks:
    """A division of `tokens`, which were read in windows of `window`. It may have no blocks."""

    def __init__(self, tokens: int, window: int) -> None:
        windows = tokens // window
        count = min(_MOST_BLOCKS, windows // math.ceil(_SHORTEST_BLOCK / window))
        self.are_whole_windows = count >= _FEWEST_BLOCKS
        if self.are_whole_windows:
            starts = [i * windows // count * window for i in range(count)]
        elif tokens >= FEWEST_TOKENS:
            count = min(_MOST_BLOCKS_INSIDE_WINDOWS, tokens // _SHORTEST_BLOCK)
            starts = [i * tokens // count for i in range(count)]
        else:
            starts = []
        self.spans = list(itertools.pairwise([*starts, tokens]))

    def mean(self, values: Sequence[float]) -> Mean:
        """`values` has one number for each token."""
        tokens, mean = len(values), statistics.fmean(values)
        if not self.spans:
            return Mean(mean, math.inf, -math.inf, math.inf, tokens)
        # The cluster-robust variance (CR2). For equal blocks, it is that of their means' mean.
        squares = (
            (math.fsum(values[begin:end]) - (end - begin) * mean) ** 2 / (tokens - (end - begin))
            for begin, end in self.spans
        )
        by_block = math.sqrt(sum(squares) / tokens)
        by_token = math.dist(values, [mean] * tokens) / tokens
        margin = max(critical_t(len(self.spans) - 1) * by_block, _CRITICAL_Z * by_token)
        return Mean(mean, max(by_block, by_token), mean - margin, mean + margin, tokens)


@functools.cache
def critical_t(freedom: int) -> float:
    """The bound that Student's |t| stays under with probability `CONFIDENCE`.

    Where t = sqrt(freedom) tan(a), the angle's density is proportional to cos(a)^(freedom - 1).
    """
    steps = 20_000
    angles = [(i + 0.5) / steps * math.pi / 2 for i in range(steps)]
    mass = list(itertools.accumulate(math.cos(angle) ** (freedom - 1) for angle in angles))
    return math.sqrt(freedom) * math.tan(angles[bisect.bisect(mass, CONFIDENCE * mass[-1])])

"""What the differences between two runs over the same tokens allow one to say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from octavo._quality.intervals import Blocks, Mean


@dataclass(frozen=True)
class Interval:
    """It has no ends if the text is too short."""

    estimate: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class SettingVerdict:
    verdict: Literal["within", "outside", "undecided"]
    perplexity_change: Interval
    tokens_to_decide: int | None = None


@dataclass(frozen=True)
class ScalesVerdict:
    """Of a file's scales against the default ones."""

    setting: str
    verdict: Literal["better", "worse", "same", "undecided"]
    kl_difference: Interval
    perplexity_change: Interval
    tokens_to_decide: int | None = None


def judge_setting(losses: Sequence[float], blocks: Blocks, threshold: float) -> SettingVerdict:
    """`losses` are each token's, in nats, less the reference's.

    A fall in perplexity counts as a rise does: either way, it is no longer the same model.
    """
    loss = blocks.mean(losses)
    least, most = math.log1p(-threshold), math.log1p(threshold)
    change = _perplexity_change(loss)
    if least <= loss.low and loss.high <= most:
        return SettingVerdict("within", change)
    if loss.high < least or most < loss.low:
        return SettingVerdict("outside", change)
    nearer = most if loss.value >= 0 else least
    return SettingVerdict("undecided", change, loss.tokens_to_tell_from(nearer))


def judge_scales(
    setting: str, divergences: Sequence[float], losses: Sequence[float], blocks: Blocks
) -> ScalesVerdict:
    """Both are each token's with the file, less its own with the default.

    The divergence decides, because it shows a difference on far fewer tokens than perplexity does.
    """
    kl = blocks.mean(divergences)
    figures = _interval(kl.value, kl.low, kl.high), _perplexity_change(blocks.mean(losses))
    if not any(divergences) and not any(losses):
        return ScalesVerdict(setting, "same", *figures)
    if kl.high < 0:
        return ScalesVerdict(setting, "better", *figures)
    if kl.low > 0:
        return ScalesVerdict(setting, "worse", *figures)
    return ScalesVerdict(setting, "undecided", *figures, kl.tokens_to_tell_from(0))


def _perplexity_change(loss: Mean) -> Interval:
    return _interval(*map(math.expm1, (loss.value, loss.low, loss.high)))


def _interval(estimate: float, low: float, high: float) -> Interval:
    return Interval(estimate, low, high) if math.isfinite(high) else Interval(estimate, None, None)

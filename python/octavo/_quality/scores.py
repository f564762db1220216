"""How well each setting predicts a text, and how far it strays from the reference."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo._core.model import Comparison
from octavo._quality.settings import REFERENCE, Settings

_FIRST_BAND = 512

Runs = dict[str, list[list[Comparison]]]
"""Against the reference, by setting, window and token."""


@dataclass(frozen=True)
class Score:
    first_position: int
    last_position: int
    tokens: int
    perplexity: float
    perplexity_change: float
    """As a share of the reference's."""
    standard_error: float
    """Of that change, were the tokens independent."""
    kl_divergence: float
    top1_agreement: float


@dataclass(frozen=True)
class Scores:
    overall: Score
    by_position: list[Score]


def run_text(
    settings: Settings, windows: Sequence[list[int]], on_run: Callable[[], object]
) -> Runs:
    found: Runs = {}
    probe = settings.reference.probe
    for window in windows:
        reference = settings.reference.run(window[:-1])
        for name in (REFERENCE, *settings.trials):
            trial = reference if name == REFERENCE else settings.trials[name].run(window[:-1])
            found.setdefault(name, []).append(probe.compare(reference, trial, window[1:]))
            on_run()
    return found


def score_runs(found: Runs) -> dict[str, Scores]:
    length = len(found[REFERENCE][0])
    return {
        name: Scores(
            _score(runs, found[REFERENCE], 0, length),
            [_score(runs, found[REFERENCE], *band) for band in _bands(length)],
        )
        for name, runs in found.items()
    }


def score_layers(
    settings: Settings, window: list[int], on_run: Callable[[], object]
) -> list[float]:
    """For each layer, the KL divergence that an e4m3 cache in it alone causes."""
    reference = settings.reference.run(window[:-1])
    divergences = [0.0] * len(settings.reference.formats)
    for layer in settings.cache.layers:
        trial = settings.one_layer(layer).run(window[:-1])
        found = settings.reference.probe.compare(reference, trial, window[1:])
        divergences[layer] = statistics.fmean(each.divergence for each in found)
        on_run()
    return divergences


def _bands(length: int) -> list[tuple[int, int]]:
    """Ranges of positions, each as long as all before it."""
    edges = [0]
    while edges[-1] < length:
        edges.append(min(length, 2 * edges[-1] or _FIRST_BAND))
    return list(itertools.pairwise(edges))


def _score(
    runs: list[list[Comparison]],
    references: list[list[Comparison]],
    begin: int,
    end: int,
) -> Score:
    found = [each for run in runs for each in run[begin:end]]
    expected = [each for run in references for each in run[begin:end]]
    if not all(math.isfinite(each.logprob) for each in found + expected):
        raise RuntimeError("the model's logits are not finite; check the weights, or use bfloat16")
    losses = [old.logprob - new.logprob for old, new in zip(expected, found, strict=True)]
    return Score(
        first_position=begin,
        last_position=end - 1,
        tokens=len(found),
        perplexity=math.exp(-statistics.fmean(each.logprob for each in found)),
        perplexity_change=math.expm1(statistics.fmean(losses)),
        standard_error=statistics.pstdev(losses) / math.sqrt(len(losses)),
        kl_divergence=statistics.fmean(each.divergence for each in found),
        top1_agreement=statistics.fmean(each.agrees for each in found),
    )

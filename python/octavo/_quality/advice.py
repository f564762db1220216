"""Which settings are within a threshold, which to serve with, and whether a scales file helps."""

from collections.abc import Iterator
from dataclasses import dataclass

from octavo._core.model import Comparison
from octavo._quality.intervals import CONFIDENCE, Blocks
from octavo._quality.scores import Runs
from octavo._quality.settings import BY_ECONOMY, REFERENCE, Settings, with_default_scales
from octavo._quality.verdicts import ScalesVerdict, SettingVerdict, judge_scales, judge_setting


@dataclass(frozen=True)
class Advice:
    threshold: float
    """As a share of the reference's perplexity."""
    confidence: float
    tokens: int
    longest_window: int
    """In tokens. The advice says nothing of longer contexts."""
    blocks: int
    blocks_are_whole_windows: bool
    settings: dict[str, SettingVerdict]
    scales_file: ScalesVerdict | None
    recommended: str | None
    serve_flags: list[str] | None


def advise(settings: Settings, runs: Runs, threshold: float) -> Advice:
    found = {name: [each for run in runs[name] for each in run] for name in runs}
    tokens, window = len(found[REFERENCE]), len(runs[REFERENCE][0])
    blocks = Blocks(tokens, window)
    verdicts = {
        name: judge_setting(_losses(found[name], found[REFERENCE]), blocks, threshold)
        for name in settings.trials
    }
    scales = _judge_file(found, blocks)
    candidates = _by_preference(settings, prefer_file=bool(scales and scales.verdict == "better"))
    best = next((name for name in candidates if verdicts[name].verdict == "within"), None)
    return Advice(
        threshold=threshold,
        confidence=CONFIDENCE,
        tokens=tokens,
        longest_window=window + 1,  # Its first token is not scored.
        blocks=len(blocks.spans),
        blocks_are_whole_windows=blocks.are_whole_windows,
        settings=verdicts,
        scales_file=scales,
        recommended=best,
        serve_flags=settings.trials[best].flags if best else None,
    )


def _judge_file(found: dict[str, list[Comparison]], blocks: Blocks) -> ScalesVerdict | None:
    """In the first setting that ran with both: one comparison keeps its stated confidence."""
    for name, file in found.items():
        if default := found.get(with_default_scales(name)):
            divergences = [a.divergence - b.divergence for a, b in zip(file, default, strict=True)]
            return judge_scales(name, divergences, _losses(file, default), blocks)
    return None


def _by_preference(settings: Settings, *, prefer_file: bool) -> Iterator[str]:
    # A cache whose every layer stays in 16 bits saves nothing.
    cache_saves = len(settings.cache.wide_layers) < len(settings.cache.layers)
    for name in BY_ECONOMY if cache_saves else ["fp8-weights"]:
        twin = with_default_scales(name)
        pair = (name, twin) if prefer_file else (twin, name)
        yield from (each for each in pair if each in settings.trials)


def _losses(trial: list[Comparison], baseline: list[Comparison]) -> list[float]:
    return [old.logprob - new.logprob for old, new in zip(baseline, trial, strict=True)]

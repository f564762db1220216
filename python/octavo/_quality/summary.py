"""The advice, in the plain lines that end a report."""

import shlex
from collections.abc import Iterator

from octavo._quality.advice import Advice
from octavo._quality.intervals import FEWEST_TOKENS
from octavo._quality.verdicts import Interval, ScalesVerdict

_GROUPS = {"within": "Within it", "outside": "Not within it", "undecided": "Undecided"}
_SCALES = {
    "better": "The scales file beats the default scales",
    "worse": "The scales file loses to the default scales",
    "same": "The scales file makes no difference: every token's result is the default's",
    "undecided": "This text cannot tell the scales file from the default scales",
}
_PERCENT, _NATS = "+.2%", "+.6f"


def summarize(advice: Advice, model: str, device: str, max_model_len: int) -> Iterator[str]:
    yield f"Threshold: perplexity within {100 * advice.threshold:g}% of the 16-bit run's."
    yield from _method(advice)
    yield from _settings(advice)
    if advice.scales_file:
        yield from _scales(advice.scales_file, advice)
    if advice.serve_flags is None:
        yield "No setting is shown to save memory within the threshold, so none is advised."
        return
    yield f"The most economical setting shown to be within the threshold is {advice.recommended}:"
    yield "  " + shlex.join(["octavo", "serve", model, *advice.serve_flags])
    yield from _caveats(advice, advice.serve_flags, device, max_model_len)


def _caveats(advice: Advice, flags: list[str], device: str, max_model_len: int) -> Iterator[str]:
    if advice.scales_file and "--kv-cache-dtype" in flags:
        winning_verdict = "better" if "--kv-scales" in flags else "worse"
        if advice.scales_file.verdict in {"better", "worse"} - {winning_verdict}:
            yield "It has the scales that lost: with the others, it is not shown to be within."
    if advice.longest_window < max_model_len:
        yield (
            f"It allows contexts of {max_model_len:,} tokens, "
            f"but only {advice.longest_window:,} were measured."
        )
    if device == "cpu" and "--quantization" in flags:
        yield "With FP8 weights, Hopper and Ada also round activations: measure again on your GPU."


def _method(advice: Advice) -> Iterator[str]:
    if not advice.blocks:
        yield f"{advice.tokens:,} tokens are too few for error bars, which need {FEWEST_TOKENS:,}."
        return
    yield (
        f"Ranges are {advice.confidence:.0%} intervals over {advice.tokens:,} tokens, "
        f"in {advice.blocks} blocks."
    )
    if not advice.blocks_are_whole_windows:
        yield (
            "With so few windows they may be too narrow: "
            "read more text (--num-tokens), or shorter windows (--max-model-len)."
        )


def _settings(advice: Advice) -> Iterator[str]:
    width = max(map(len, advice.settings), default=0)
    for verdict, title in _GROUPS.items():
        group = {name: each for name, each in advice.settings.items() if each.verdict == verdict}
        if group:
            yield f"{title}:"
        for name, each in group.items():
            more = _more_text(each.tokens_to_decide, advice) if verdict == "undecided" else ""
            yield f"  {name:{width}}  {_range(each.perplexity_change, _PERCENT)}{more}"


def _scales(scales: ScalesVerdict, advice: Advice) -> Iterator[str]:
    more = _more_text(scales.tokens_to_decide, advice) if scales.verdict == "undecided" else ""
    yield f"{_SCALES[scales.verdict]}{more}."
    if scales.verdict != "same":
        yield (
            f"  In {scales.setting} it changes KL by {_range(scales.kl_difference, _NATS)}, "
            f"and perplexity by {_range(scales.perplexity_change, _PERCENT)}."
        )


def _more_text(tokens: int | None, advice: Advice) -> str:
    if tokens:
        return f"; about {tokens:,} tokens in all may decide"
    return "; too close to forecast how much text would decide" if advice.blocks else ""


def _range(interval: Interval, form: str) -> str:
    ends = "" if interval.low is None else f" ({interval.low:{form}} to {interval.high:{form}})"
    return f"{interval.estimate:{form}}{ends}"

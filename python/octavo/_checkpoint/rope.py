"""Rotary position embeddings: every supported kind is a set of frequencies and one factor."""

import math
from dataclasses import dataclass

from octavo._checkpoint.fields import Fields


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: list[float]
    """Radians a position, for each pair of channels."""
    max_positions: int
    attention_factor: float = 1.0
    """Multiplies the cosines and the sines."""


def read_rope(config: Fields, head_dim: int, max_positions: int) -> Rope:
    """Reads `rope_theta` with `rope_scaling`, or the newer `rope_parameters`."""
    parameters, scaling = config.nested("rope_parameters"), config.nested("rope_scaling")
    # `rope_scaling` wins, as that is what model cards tell people to add; it need not repeat theta.
    rope = scaling if scaling.values else parameters
    has_theta = next(
        (part for part in (rope, config, parameters) if part.has("rope_theta")), config
    )
    theta = has_theta.positive("rope_theta", 10000.0)
    if theta <= 1:
        has_theta.reject("rope_theta", "above 1")
    for part in (config, rope):
        if part.positive("partial_rotary_factor", 1.0) != 1:
            part.refuse("partial_rotary_factor", "Octavo rotates whole heads")
    for key, value in rope.values.items():
        if isinstance(value, dict) or key == "mrope_section":
            rope.refuse(key, "Octavo uses one rotation for all layers and channels")

    plain = [theta ** (-channel / head_dim) for channel in range(0, head_dim, 2)]
    type_key = "rope_type" if rope.has("rope_type") else "type"
    match rope.text(type_key, "default"):
        case "default":
            if rope.positive("factor", 1.0) != 1 and not rope.has(type_key):
                rope.fail("factor is given without rope_type; name linear, llama3 or yarn")
            return Rope(plain, max_positions)
        case "linear":
            factor = rope.positive("factor")
            return Rope([frequency / factor for frequency in plain], int(max_positions * factor))
        case "llama3":
            return _llama3(
                rope, plain, _trained_positions(config, rope, max_positions), max_positions
            )
        case "yarn":
            trained = _trained_positions(config, rope, max_positions)
            return _yarn(rope, plain, theta, trained, max_positions)
    rope.refuse(type_key, "Octavo has the RoPE types default, linear, llama3 and yarn")


def _trained_positions(config: Fields, rope: Fields, max_positions: int) -> int:
    key = "original_max_position_embeddings"
    return config.integer(key, rope.integer(key, max_positions))


def _slow_down(frequency: float, factor: float, share: float) -> float:
    """Blends a frequency with itself ÷ `factor`: not at all at `share` 0, and wholly at 1."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share) + frequency / factor * share


def _llama3(rope: Fields, plain: list[float], trained: int, max_positions: int) -> Rope:
    """Slows the channels that turn fewer than `high_freq_factor` times in the trained length."""
    factor = rope.positive("factor")
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        rope.reject("high_freq_factor", "above low_freq_factor")
    scaled = [
        _slow_down(frequency, factor, (many - frequency * trained / math.tau) / (many - few))
        for frequency in plain
    ]
    return Rope(scaled, max_positions)


def _yarn(rope: Fields, plain: list[float], theta: float, trained: int, max_positions: int) -> Rope:
    """YaRN (Peng et al., 2023): the ramp runs over channels, and attention is sharpened."""
    factor = rope.positive("factor", max_positions / trained)

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau), theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(rope.positive("beta_fast", 32.0))
    last = pair_that_turns(rope.positive("beta_slow", 1.0))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    scaled = [
        _slow_down(frequency, factor, (pair - first) / (last - first or 1e-3))
        for pair, frequency in enumerate(plain)
    ]

    implied = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        implied = sharpening(rope.positive("mscale")) / sharpening(rope.positive("mscale_all_dim"))
    # Qwen's instructions add YaRN and leave max_position_embeddings at the trained length.
    reach = max(max_positions, int(trained * factor))
    return Rope(scaled, reach, rope.positive("attention_factor", implied))

"""Rotary position embeddings: every supported kind is a set of frequencies and one factor."""

import math
from typing import Any, NamedTuple

from octavo._checkpoint.fields import Fields
from octavo._checks import INT32_MAX
from octavo._core.spec import RopeSpec
from octavo._families._family import Config

_TRAINED = "original_max_position_embeddings"
# A rope's keys. The last three are found in published configs, and transformers ignores them too.
_KEYS = f"""
    rope_type type rope_theta partial_rotary_factor factor {_TRAINED} attention_factor
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim
    short_factor long_factor finetuned attn_factor max_position_embeddings
""".split()


class _Scaled(NamedTuple):
    inverse_frequencies: list[float]
    max_positions: int
    attention_factor: float = 1.0


def rope_fields(config: Fields) -> Fields:
    """`rope_scaling` wins over the newer `rope_parameters`: model cards tell people to add it."""
    parameters, scaling = config.nested("rope_parameters"), config.nested("rope_scaling")
    return scaling if scaling.values else parameters


def rope(
    config: Config,
    theta: float = 1e4,
    *,
    share: float | None = None,
    own_keys: tuple[str, ...] = (),
    **fields: Any,
) -> RopeSpec:
    """The one rope of a model, from `rope_theta` with `rope_scaling`, or from `rope_parameters`.

    `theta` and `share`, of a head that turns, are defaults. Without a `share`, all of it must.
    `own_keys` are those that the family reads itself, and `fields` are more of `RopeSpec`'s.
    """
    own = rope_fields(config)
    places = (own, config, config.nested("rope_parameters"))
    return _read(config, own, _theta(theta, *places), _share(share, *places), own_keys, fields)


def global_and_local_ropes(
    config: Config, theta: float, local_theta: float | None = None
) -> list[RopeSpec]:
    """For layers that see all keys, and for those with a window, which `rope_scaling` spares.

    `rope_parameters` may describe each. Without a `local_theta`, both have the same by default.
    """
    parameters, scaling = config.nested("rope_parameters"), config.nested("rope_scaling")
    is_by_kind = parameters.has("full_attention") or parameters.has("sliding_attention")
    full = parameters.nested("full_attention") if is_by_kind else parameters
    sliding = parameters.nested("sliding_attention")
    own = scaling if scaling.values else full
    theta = _theta(theta, own, config, full)
    return [
        _read(config, own, theta, _share(None, own, config), (), {}),
        _read(
            config, sliding, _theta(local_theta or theta, sliding), _share(None, sliding), (), {}
        ),
    ]


def rope_of_kind(config: Config, kind: str, theta: float) -> RopeSpec:
    """From the entry of `rope_parameters` for a kind of layer, whose type may be `proportional`.

    That has the frequencies and the pairs of a whole head, but only its fastest pairs turn.
    """
    if config.has("rope_scaling"):
        config.refuse("rope_scaling", "describe each kind of layer in rope_parameters")
    if not config.nested("rope_parameters").has(kind):
        config.reject("rope_parameters", f"an object with an entry for {kind}")
    own = config.nested("rope_parameters").nested(kind)
    places = (own, config) if kind == "full_attention" else (own,)
    theta = _theta(theta, *places)
    if own.get("rope_type") != "proportional":
        return _read(config, own, theta, _share(None, *places), (), {})
    linear = {**own.values, "rope_type": "linear", "factor": own.get("factor", 1)}
    whole = _read(config, Fields(linear, own.source), theta, 1, (), {})
    pairs = whole.head_dim // 2
    turning = int(pairs * _share(1, *places))
    return RopeSpec(
        head_dim=whole.head_dim,
        max_positions=whole.max_positions,
        inverse_frequencies=whole.inverse_frequencies[:turning] + [0] * (pairs - turning),
    )


def _theta(usual: float, *places: Fields) -> float:
    place = next((place for place in places if place.has("rope_theta")), places[0])
    theta = place.positive("rope_theta", usual)
    if theta <= 1:
        place.reject("rope_theta", "above 1")
    return theta


def _share(usual: float | None, *places: Fields) -> float:
    key = "partial_rotary_factor"
    shares = [place.positive(key) for place in places if place.has(key)]
    for place in places:
        if usual is None and place.positive(key, 1.0) != 1:
            place.refuse(key, "this family turns whole heads")
        if place.positive(key, 1.0) > 1:
            place.reject(key, "at most 1")
    return shares[0] if shares else usual or 1.0


def _read(
    config: Config,
    own: Fields,
    theta: float,
    share: float,
    own_keys: tuple[str, ...],
    fields: dict[str, Any],
) -> RopeSpec:
    for key in own.values:
        if own.has(key) and key not in (*_KEYS, *own_keys):
            own.refuse(key, "Octavo's RoPE lacks it in this family")
    turning = int(config.head_dim * share)
    if turning % 2 or not turning:
        config.fail(f"partial_rotary_factor must leave whole pairs, not {turning} channels")
    plain = [theta ** (-channel / turning) for channel in range(0, turning, 2)]
    scaled = _scale(config, own, plain, theta)
    return RopeSpec(
        head_dim=config.head_dim,
        max_positions=min(scaled.max_positions, INT32_MAX),
        inverse_frequencies=scaled.inverse_frequencies,
        attention_factor=scaled.attention_factor,
        **fields,
    )


def _scale(config: Config, rope: Fields, plain: list[float], theta: float) -> _Scaled:
    positions = config.integer("max_position_embeddings")

    def trained() -> int:
        return config.integer(_TRAINED, rope.integer(_TRAINED, positions))

    type_key = "rope_type" if rope.has("rope_type") else "type"
    match rope.text(type_key, "default"):
        case "default":
            if rope.positive("factor", 1.0) != 1 and not rope.has(type_key):
                rope.fail("factor is given without rope_type; name linear, llama3 or yarn")
            return _Scaled(plain, positions)
        case "linear":
            factor = rope.positive("factor")
            return _Scaled([frequency / factor for frequency in plain], int(positions * factor))
        case "llama3":
            return _llama3(rope, plain, trained(), positions)
        case "yarn" if not rope.has("long_factor"):
            return _yarn(rope, plain, theta, trained(), positions)
        case "longrope" | "su" | "yarn":  # The first Phi-3 configs had those two names for it.
            return _longrope(rope, plain, trained(), positions, config.max_model_len or positions)
    rope.refuse(type_key, "Octavo has the RoPE types default, linear, llama3, yarn and longrope")


def _slow_down(frequency: float, factor: float, share: float) -> float:
    """Blends a frequency with itself ÷ `factor`: not at all at `share` 0, and wholly at 1."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share) + frequency / factor * share


def _llama3(rope: Fields, plain: list[float], trained: int, max_positions: int) -> _Scaled:
    """Slows the channels that turn fewer than `high_freq_factor` times in the trained length."""
    factor = rope.positive("factor")
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        rope.reject("high_freq_factor", "above low_freq_factor")
    scaled = [
        _slow_down(frequency, factor, (many - frequency * trained / math.tau) / (many - few))
        for frequency in plain
    ]
    return _Scaled(scaled, max_positions)


def _yarn(
    rope: Fields, plain: list[float], theta: float, trained: int, max_positions: int
) -> _Scaled:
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
    return _Scaled(scaled, reach, rope.positive("attention_factor", implied))


def _longrope(
    rope: Fields, plain: list[float], trained: int, max_positions: int, length: int
) -> _Scaled:
    """LongRoPE (Ding et al., 2024): each pair is slowed by a factor of its own.

    Cached keys cannot be turned again, so the longest request allowed picks the factors for all.
    """
    key = "long_factor" if length > trained else "short_factor"
    factors = rope.get(key)
    if not (
        isinstance(factors, list)
        and len(factors) == len(plain)
        and all(type(factor) in (int, float) and factor > 0 for factor in factors)
    ):
        rope.reject(key, f"a list of {len(plain)} positive numbers for longrope")
    stretch = max(rope.positive("factor", max_positions / trained), 1)
    implied = math.sqrt(1 + math.log(stretch) / math.log(max(trained, 2)))
    scaled = [frequency / factor for frequency, factor in zip(plain, factors, strict=True)]
    return _Scaled(scaled, max_positions, rope.positive("attention_factor", implied))

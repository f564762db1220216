"""A planned batch, and the passes of `Attention` that score it as FlashInfer does."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.compat._arguments import refuse
from octavo.compat._settings import Limits, Settings
from octavo.compat.flashinfer._batch import Batch, Shape


@dataclass(frozen=True)
class Scoring:
    """The options that `plan` takes, and that `forward` takes again."""

    causal: bool
    pos_encoding_mode: str = "NONE"
    window_left: int = -1
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    rope_scale: float | None = None
    rope_theta: float | None = None


class Pass(NamedTuple):
    """One run over a share of the keys."""

    settings: Settings
    mask: Tensor | None


@dataclass(frozen=True)
class Step:
    batch: Batch
    shape: Shape
    limits: Limits
    allow_splits: bool
    batch_invariant: bool
    mask: Tensor | None
    has_sinks: bool | None
    """What `plan` was promised of every run, if anything."""

    def passes(self, scoring: Scoring, device: torch.device) -> list[Pass]:
        mode = scoring.pos_encoding_mode
        refuse("plan", rope_scale=scoring.rope_scale, rope_theta=scoring.rope_theta)
        if mode not in ("NONE", "ALIBI"):
            raise NotImplementedError(f"plan: Octavo does not support pos_encoding_mode={mode!r}")
        has_fp8_queries = self.shape.q_dtype == torch.float8_e4m3fn
        settings = Settings(
            num_heads=self.shape.num_heads,
            causal=scoring.causal and self.mask is None,  # a custom mask replaces the causal one
            window=max(scoring.window_left + 1, 0),
            soft_cap=scoring.logits_soft_cap or 0.0,
            custom_mask=None if self.mask is None else "full",
            allow_splits=self.allow_splits,
            math="fast" if has_fp8_queries and not self.batch_invariant else "exact",
            batch_invariant=self.batch_invariant,
        )
        return self._alibi(settings, device) if mode == "ALIBI" else [Pass(settings, self.mask)]

    def _alibi(self, settings: Settings, device: torch.device) -> list[Pass]:
        """FlashInfer adds slope x (key - position), and Octavo takes off slope x |key - position|.
        They agree up to the token's position, so later keys get a pass with negated slopes."""
        refuse("plan with ALIBI", logits_soft_cap=settings.soft_cap)
        slopes = _alibi_slopes(settings.num_heads)
        earlier = Pass(dataclasses.replace(settings, causal=True, alibi_slopes=slopes), self.mask)
        if settings.causal:
            return [earlier]
        negated = tuple(-slope for slope in slopes)
        later = dataclasses.replace(settings, alibi_slopes=negated, custom_mask="full")
        mask = self.batch.later_keys(device)
        return [earlier, Pass(later, mask if self.mask is None else mask & self.mask)]


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """Those of the ALiBi paper: heads past a power of two take the steps of the next one's."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-4 * step / whole) for step in steps)

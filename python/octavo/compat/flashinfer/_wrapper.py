"""What all of FlashInfer's wrappers do: plan a batch, then run it."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from octavo.attention import Attention, CacheSpec, KvCache
from octavo.compat._arguments import format_of, refuse
from octavo.compat._settings import Limits, Settings
from octavo.compat.flashinfer._batch import Batch, Shape, alibi_slopes
from octavo.compat.flashinfer.page import Layout

Scale: TypeAlias = float | Tensor | None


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


@dataclass(frozen=True)
class _Step:
    batch: Batch
    shape: Shape
    limits: Limits
    allow_splits: bool
    mask: Tensor | None

    def settings(self, scoring: Scoring) -> Settings:
        mode = scoring.pos_encoding_mode
        refuse("plan", rope_scale=scoring.rope_scale, rope_theta=scoring.rope_theta)
        if mode not in ("NONE", "ALIBI"):
            raise NotImplementedError(f"plan: Octavo does not support pos_encoding_mode={mode!r}")
        causal = scoring.causal and self.mask is None  # a custom mask replaces the causal one
        if mode == "ALIBI" and (scoring.logits_soft_cap or not causal):
            raise NotImplementedError("plan: ALIBI must be causal, without a soft cap or a mask")
        return Settings(
            num_heads=self.shape.num_heads,
            causal=causal,
            window=max(scoring.window_left + 1, 0),
            soft_cap=scoring.logits_soft_cap or 0.0,
            alibi_slopes=alibi_slopes(self.shape.num_heads) if mode == "ALIBI" else None,
            custom_mask=None if self.mask is None else "full",
            allow_splits=self.allow_splits,
            math="fast" if self.shape.q_dtype == torch.float8_e4m3fn else "exact",
        )


class Planner:
    """Keeps an `Attention` for each set of options that it has met."""

    def __init__(self, device: Any, kv_layout: Layout) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise KeyError(f"kv_layout is {kv_layout!r}, but it must be 'NHD' or 'HND'")
        self.device = torch.empty(0, device=device).device  # with its index
        self._layout: Layout = kv_layout
        self._graph_limits: Limits | None = None  # with 0 tokens until the first plan
        self._instances: dict[tuple[CacheSpec, Settings, Limits], Attention] = {}
        self._planned: set[Attention] = set()
        self._step: _Step | None = None

    def _plan(
        self,
        batch: Batch,
        shape: Shape,
        scoring: Scoring,
        disable_split_kv: bool = False,
        masks: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        size = batch.size()
        limits = size.with_room()
        has_mask = any(mask is not None for mask in masks)
        if self._graph_limits is not None:
            refuse("plan in CUDA-graph mode", custom_mask=has_mask)
            requests, tokens, pages = self._graph_limits
            if size.max_requests != requests:
                raise ValueError(
                    f"plan: the CUDA graph's batch size is {requests}, not {size.max_requests}"
                )
            limits = Limits(requests, tokens or max(size.max_query_tokens, 1), pages)
        mask = batch.mask_table(*masks).to(self.device) if has_mask else None
        step = _Step(batch, shape, limits, not disable_split_kv, mask)
        self._choose(step, scoring, set())
        if self._graph_limits is not None:
            self._graph_limits = limits
            # A graph may hold any of the others, and its replay asks nobody.
            for (spec, _, _), attention in self._instances.items():
                if attention not in self._planned and spec.page_size == shape.page_size:
                    batch.plan(attention)
                    self._planned.add(attention)

    def _choose(self, step: _Step, scoring: Scoring, planned: set[Attention]) -> None:
        shape = step.shape
        spec = CacheSpec(
            device=self.device,
            dtype=format_of(shape.kv_dtype, "plan"),
            page_size=shape.page_size,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
        )
        settings = step.settings(scoring)
        key = (spec, settings, step.limits)
        attention = self._instances.get(key) or settings.make(spec, step.limits)
        if attention not in planned:
            step.batch.plan(attention)
        self._instances[key] = self._attention = attention
        self._step, self._scoring, self._planned = step, scoring, planned | {attention}

    def _current(self) -> _Step:
        if self._step is None:
            raise RuntimeError("run: there is no plan yet; call plan first")
        return self._step

    def _rescore(self, scoring: Scoring) -> None:
        step = self._current()
        if scoring != self._scoring:
            self._choose(step, scoring, self._planned)

    def _run(
        self,
        q: Tensor,
        halves: tuple[Tensor, Tensor],
        scales: tuple[Scale, Scale, Scale],
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        window_left: int | None = None,
        sinks: Tensor | None = None,
    ) -> Any:
        step = self._current()
        shape, scoring = step.shape, self._scoring
        if out is None:
            out = q.new_empty(q.shape, dtype=shape.out_dtype)
        if (q.dtype, out.dtype) != (shape.q_dtype, shape.out_dtype):
            raise ValueError(
                f"run: q is {q.dtype} and out {out.dtype}, but plan's q_data_type is "
                f"{shape.q_dtype} and its o_data_type {shape.out_dtype}"
            )
        if window_left not in (None, scoring.window_left):
            raise ValueError(f"run: window_left is {window_left}, but plan's {scoring.window_left}")
        if return_lse and lse is None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        if scoring.pos_encoding_mode == "ALIBI":  # FlashInfer's scores differ by a constant a row
            refuse("run with ALIBI", return_lse=lse, sinks=sinks)

        if isinstance(scales[0], Tensor) and scales[0].numel() != 1:
            raise NotImplementedError("run: Octavo does not support a q_scale for each head")
        q_scale, k_scale, v_scale = (1.0 if scale is None else scale for scale in scales)
        sm_scale = shape.head_dim**-0.5 if scoring.sm_scale is None else scoring.sm_scale
        self._attention.run(
            q,
            KvCache(*halves, layout=self._layout, k_scale=k_scale, v_scale=v_scale),
            out,
            lse=lse,
            softmax_scale=sm_scale * float(q_scale),
            sinks=sinks,
            mask=step.mask,
        )
        if lse is not None:
            lse.div_(math.log(2))
        return (out, lse) if return_lse else out


class Wrapper(Planner):
    """Octavo has its own workspace. The caller's buffers only give it a device and sizes."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: Layout,
        backend: str,
        graph_buffers: tuple[Tensor | None, Tensor | None] | None,
    ) -> None:
        """`graph_buffers` are those for an indptr and for the page indices."""
        super().__init__(workspace.device, kv_layout)
        if backend not in ("auto", "fa2", "fa3"):
            raise NotImplementedError(f"Octavo does not stand in for the backend {backend!r}")
        if graph_buffers is not None:
            indptr, indices = graph_buffers
            if indptr is None or indices is None:
                raise ValueError("use_cuda_graph needs the indptr and indices buffers")
            self._graph_limits = Limits(len(indptr) - 1, 0, len(indices))

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graph_limits is not None

    def workspace_size(self, *batch: Any, **options: Any) -> tuple[int, int]:
        """No batch needs a byte of the caller's."""
        return 0, 0

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """There is nothing to reset."""

    def end_forward(self) -> None:
        """There is nothing to end."""


def refuse_fixed_splits(fixed_split_size: int | None) -> None:
    refuse("plan", fixed_split_size=fixed_split_size not in (None, -1))  # both leave it open


def require_one_head_dim(head_dim_qk: int, head_dim_vo: int | None) -> None:
    if head_dim_vo not in (None, head_dim_qk):
        raise NotImplementedError("plan: Octavo needs head_dim_vo to equal head_dim_qk")

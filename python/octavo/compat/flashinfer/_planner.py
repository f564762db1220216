"""What all of FlashInfer's calls do: plan a batch, then run it."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from octavo.attention import Attention, CacheSpec, KvCache, merge
from octavo.compat._arguments import format_of, refuse
from octavo.compat._settings import Limits, Settings
from octavo.compat.flashinfer._batch import Batch, Shape
from octavo.compat.flashinfer._step import Scoring, Step
from octavo.compat.flashinfer.page import Layout

Scale: TypeAlias = float | Tensor | None
LseBase = Literal["log2", "ln"]
LseLayout = Literal["NH", "HN"]


class Outputs(NamedTuple):
    """The arguments of `run` that say where its results go, and in what form."""

    out: Tensor | None = None
    lse: Tensor | None = None
    return_lse: bool = False
    lse_base: LseBase = "log2"
    lse_layout: LseLayout = "NH"

    def tensors(self, q: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The output and the LSE, allocated if they are wanted and were not given."""
        if self.lse_base not in ("log2", "ln"):
            raise ValueError(f"run: lse_base is {self.lse_base!r}, not 'log2' or 'ln'")
        if self.lse_layout not in ("NH", "HN"):
            raise ValueError(f"run: lse_layout is {self.lse_layout!r}, not 'NH' or 'HN'")
        out = q.new_empty(q.shape, dtype=dtype) if self.out is None else self.out
        if self.lse is None and not self.return_lse:
            return out, None
        shape = q.shape[:2] if self.lse_layout == "NH" else q.shape[1::-1]
        lse = q.new_empty(shape, dtype=torch.float32) if self.lse is None else self.lse
        if lse.shape != shape:
            raise ValueError(
                f"run: lse is {list(lse.shape)}, but lse_layout {self.lse_layout!r} "
                f"needs {list(shape)}"
            )
        return out, lse


class Planner:
    """Keeps an `Attention` for each set of options that it has met."""

    def __init__(self, device: Any, kv_layout: Layout) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise KeyError(f"kv_layout is {kv_layout!r}, but it must be 'NHD' or 'HND'")
        self.device = torch.empty(0, device=device).device  # with its index
        self._layout: Layout = kv_layout
        self._graph_limits: Limits | None = None  # with 0 tokens if the first plan sets them
        self._instances: dict[tuple[CacheSpec, Settings, Limits], Attention] = {}
        self._planned: set[Attention] = set()
        self._step: Step | None = None
        self._is_invariant = False

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """There is nothing to compile."""

    def _plan(
        self,
        batch: Batch,
        shape: Shape,
        scoring: Scoring,
        disable_split_kv: bool = False,
        masks: tuple[Tensor | None, Tensor | None] = (None, None),
        has_sinks: bool | None = None,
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
        step = Step(batch, shape, limits, not disable_split_kv, self._is_invariant, mask, has_sinks)
        self._choose(step, scoring)
        if self._graph_limits is not None:
            self._graph_limits = limits
            # A graph may hold any of the others, and its replay asks nobody.
            for (spec, _, _), attention in self._instances.items():
                if attention not in self._planned and spec.page_size == shape.page_size:
                    batch.plan(attention)
                    self._planned.add(attention)

    def _choose(self, step: Step, scoring: Scoring) -> None:
        shape = step.shape
        spec = CacheSpec(
            device=self.device,
            dtype=format_of(shape.kv_dtype, "plan"),
            page_size=shape.page_size,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
        )
        passes = step.passes(scoring, self.device)
        if len(passes) > 1 and self._graph_limits is not None:  # a replay would use an old mask
            raise NotImplementedError("plan: ALIBI must be causal in CUDA-graph mode")
        planned = self._planned if step is self._step else set()
        runs = []
        for settings, mask in passes:
            key = (spec, settings, step.limits)
            attention = self._instances.get(key) or self._make(*key)
            if attention not in planned:
                step.batch.plan(attention)
                planned.add(attention)
            self._instances[key] = attention
            runs.append((attention, mask))
        self._step, self._scoring, self._runs, self._planned = step, scoring, runs, planned

    def _make(self, spec: CacheSpec, settings: Settings, limits: Limits) -> Attention:
        return settings.make(spec, limits)

    def _current(self) -> Step:
        if self._step is None:
            raise RuntimeError("run: there is no plan yet; call plan first")
        return self._step

    def _rescore(self, scoring: Scoring) -> None:
        step = self._current()
        if scoring != self._scoring:
            self._choose(step, scoring)

    def _run(
        self,
        q: Tensor,
        halves: tuple[Tensor, Tensor],
        scales: tuple[Scale, Scale, Scale],
        outputs: Outputs,
        window_left: int | None = None,
        sinks: Tensor | None = None,
    ) -> Any:
        step = self._current()
        shape, scoring = step.shape, self._scoring
        out, lse = outputs.tensors(q, shape.out_dtype)
        if (q.dtype, out.dtype) != (shape.q_dtype, shape.out_dtype):
            raise ValueError(
                f"run: q is {q.dtype} and out {out.dtype}, but plan's q_data_type is "
                f"{shape.q_dtype} and its o_data_type {shape.out_dtype}"
            )
        if window_left not in (None, scoring.window_left):
            raise ValueError(f"run: window_left is {window_left}, but plan's {scoring.window_left}")
        if step.has_sinks not in (None, sinks is not None):
            given = "no sinks" if sinks is None else "sinks"
            raise ValueError(f"run: there are {given}, but plan's has_sinks is {step.has_sinks}")
        if scoring.pos_encoding_mode == "ALIBI":  # FlashInfer's scores differ by a constant a row
            refuse("run with ALIBI", return_lse=lse, sinks=sinks)

        q_scale, k_scale, v_scale = scales
        scale = shape.head_dim**-0.5 if scoring.sm_scale is None else scoring.sm_scale
        if q_scale is not None:
            if isinstance(q_scale, Tensor) and q_scale.numel() != 1:
                raise NotImplementedError("run: Octavo does not support a q_scale for each head")
            scale = scale * float(q_scale)
        k_scale = 1.0 if k_scale is None else k_scale
        v_scale = 1.0 if v_scale is None else v_scale
        cache = KvCache(*halves, layout=self._layout, k_scale=k_scale, v_scale=v_scale)
        by_token = lse.T if lse is not None and outputs.lse_layout == "HN" else lse
        if len(self._runs) == 1:
            attention, mask = self._runs[0]
            attention.run(q, cache, out, lse=by_token, softmax_scale=scale, sinks=sinks, mask=mask)
        else:
            self._run_and_merge(q, cache, (out, by_token), scale, sinks)
        if lse is not None and outputs.lse_base == "log2":
            lse.div_(math.log(2))
        return (out, lse) if outputs.return_lse else out

    def _run_and_merge(
        self,
        q: Tensor,
        cache: KvCache,
        result: tuple[Tensor, Tensor | None],
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        states: list[tuple[Tensor, Tensor]] = [
            Outputs(return_lse=True).tensors(q, result[0].dtype) for _ in self._runs
        ]
        for (attention, mask), (out, lse) in zip(self._runs, states, strict=True):
            attention.run(q, cache, out, lse=lse, softmax_scale=scale, sinks=sinks, mask=mask)
        merge(states, result[0], lse=result[1])

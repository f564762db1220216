"""What FlashInfer's batch wrappers share beside planning: their buffers and their promises."""

from typing import Any

from torch import Tensor

from octavo.compat._settings import Limits
from octavo.compat.flashinfer._planner import Planner
from octavo.compat.flashinfer.page import Layout


class Wrapper(Planner):
    """Octavo has its own workspace. The caller's buffers only give it a device and sizes."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: Layout,
        backend: str,
        graph_buffers: tuple[Tensor | None, Tensor | None] | None,
        batch_invariant: bool,
        max_total_num_rows: int | None = None,
    ) -> None:
        """`graph_buffers` are those for an indptr and for the page indices."""
        super().__init__(workspace.device, kv_layout)
        require_backend(backend)
        self._is_invariant = self._is_always_invariant = bool(batch_invariant)
        if max_total_num_rows is not None and (graph_buffers is None or max_total_num_rows < 1):
            raise ValueError(
                f"max_total_num_rows is {max_total_num_rows}, but it must be positive, "
                "and needs use_cuda_graph"
            )
        if graph_buffers is not None:
            indptr, indices = graph_buffers
            if indptr is None or indices is None:
                raise ValueError("use_cuda_graph needs the indptr and indices buffers")
            self._graph_limits = Limits(len(indptr) - 1, max_total_num_rows or 0, len(indices))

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

    def _fix_splits(self, fixed_split_size: int | None) -> None:
        """A fixed size is there to make results batch-invariant, so any size does that."""
        size = -1 if fixed_split_size is None else fixed_split_size
        if size < 1 and size != -1:
            raise ValueError(f"plan: fixed_split_size is {fixed_split_size}, not positive or -1")
        self._is_invariant = self._is_always_invariant or size != -1


def require_backend(backend: str) -> None:
    if backend not in ("auto", "fa2", "fa3"):
        raise NotImplementedError(f"Octavo does not stand in for the backend {backend!r}")


def require_one_head_dim(head_dim_qk: int, head_dim_vo: int | None) -> None:
    if head_dim_vo not in (None, head_dim_qk):
        raise NotImplementedError("plan: Octavo needs head_dim_vo to equal head_dim_qk")

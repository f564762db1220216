"""Tensor parallelism: what can be refused before any weight is read."""

import os

from octavo import _core
from octavo._core.spec import ModelSpec
from octavo._device import preload


def share_one_gpu() -> bool:
    """For testing a sharded model on a machine with one GPU."""
    return os.environ.get("OCTAVO_RANKS_SHARE_GPU") == "1"


def prepare_ranks(size: int, model: ModelSpec, device: str) -> None:
    model.validate_ranks(size)
    if size > 1 and device == "cuda" and not share_one_gpu():
        if size > (count := _core.cuda_device_count()):
            raise ValueError(
                f"tensor_parallel_size is {size}, but the number of visible GPUs is {count}; "
                "lower it, or check CUDA_VISIBLE_DEVICES"
            )
        preload("libnccl.so.2")


def describe_ranks(size: int, device: str) -> str:
    if device == "cpu":
        return f"{size}, which share the CPU's threads; sizes are totals"
    where = "which share one GPU" if share_one_gpu() else "one a GPU, linked by NCCL"
    return f"{size}, {where}; sizes are totals"

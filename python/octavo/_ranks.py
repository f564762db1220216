"""Tensor parallelism: what can be refused before any weight is read."""

import os

from octavo import _core
from octavo._checkpoint.config import ModelConfig
from octavo._device import preload


def share_one_gpu() -> bool:
    """For testing a sharded model on a machine with one GPU."""
    return os.environ.get("OCTAVO_RANKS_SHARE_GPU") == "1"


def prepare_ranks(size: int, config: ModelConfig, device: str) -> None:
    if not _divides(size, config):
        sizes = [each for each in range(1, config.num_heads + 1) if _divides(each, config)]
        raise ValueError(
            f"tensor_parallel_size is {size}, which cannot share {config.num_heads} heads, "
            f"{config.num_kv_heads} KV heads and {config.intermediate_size} MLP channels equally; "
            f"use one of {', '.join(map(str, sizes))}"
        )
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


def _divides(size: int, config: ModelConfig) -> bool:
    """KV heads are repeated where there are fewer than ranks."""
    kv_heads_fit = config.num_kv_heads % size == 0 or size % config.num_kv_heads == 0
    return kv_heads_fit and config.num_heads % size == 0 and config.intermediate_size % size == 0

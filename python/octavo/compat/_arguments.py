"""Other libraries' arguments in the terms of `octavo.attention`."""

from typing import Any

import torch
from torch import Tensor

_FORMATS = {
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}


def refuse(operation: str, **arguments: Any) -> None:
    """Raises for the first of the arguments that is set."""
    for name, value in arguments.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"{operation}: Octavo does not support {name}")


def refuse_gradients(operation: str, *tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise NotImplementedError(f"{operation}: Octavo has no backward pass; use torch.no_grad()")


def format_of(dtype: torch.dtype, operation: str) -> str:
    if dtype not in _FORMATS:
        formats = ", ".join(map(str, _FORMATS))
        raise ValueError(f"{operation}: keys and values are {dtype}, but must be one of {formats}")
    return _FORMATS[dtype]


def to_host(indices: Tensor, name: str, rank: int = 1) -> Tensor:
    """A copy for the planner, which waits for a GPU that holds the original."""
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(indices).__name__}")
    if indices.ndim != rank or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be int32 or int64 of rank {rank}, "
            f"but it is {indices.dtype}{list(indices.shape)}"
        )
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{name} is read on the host, which a CUDA graph cannot capture")
    return indices.to("cpu", copy=True)


def with_equal_strides(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Copies ragged K and V only if they are laid out differently."""
    return (k, v) if k.stride() == v.stride() else (k.contiguous(), v.contiguous())

"""How other libraries' arrays and streams reach the native calls. PyTorch is never imported."""

import sys
from typing import Any, Protocol


class Tensor(Protocol):
    def __dlpack__(self) -> Any: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


Stream = int | TorchStream | None


class Streams:
    """Finds the stream for calls on one device."""

    def __init__(self, cuda_index: int | None, follow_torch: bool) -> None:
        self._cuda_index = cuda_index
        self._follows_torch = follow_torch and cuda_index is not None
        if self._follows_torch:
            sys.modules["torch"].cuda.init()

    def choose(self, stream: Stream) -> int:
        if stream is None:
            if not self._follows_torch:
                return 0
            # `torch.cuda.current_stream` alone takes longer than a kernel's launch.
            current: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(self._cuda_index)
            return current
        if self._cuda_index is None:
            raise ValueError("attention: a stream was given, but the cache is on the CPU")
        address = getattr(stream, "cuda_stream", stream)
        if not isinstance(address, int) or address < 0:
            raise TypeError(f"attention: stream is {stream!r}, not a CUDA stream or its address")
        return address


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def is_traced() -> bool:
    """Whether `torch.compile` is reading the calling code, and not running it."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def empty_like(rows: Any, operation: str) -> Any:
    """A dense output for `rows`, from their own library."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(rows, torch.Tensor):
        if rows.dtype is torch.float8_e4m3fn:
            return rows.new_empty(rows.shape, dtype=torch.bfloat16)
        return torch.empty_like(rows) if rows.is_contiguous() else rows.new_empty(rows.shape)
    if hasattr(rows, "__array_namespace__"):
        return rows.__array_namespace__().empty(rows.shape, dtype=rows.dtype, device=rows.device)
    raise TypeError(f"{operation}: cannot make an output like a {type(rows).__name__}; pass out")

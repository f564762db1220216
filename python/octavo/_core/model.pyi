from collections.abc import Mapping, Sequence
import enum
import os

import octavo._core.spec


class File:
    """Stays open for as long as one of its tensors lives."""

    def __init__(self, path: str | os.PathLike) -> None: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes: ...

class StoredTensor:
    """Its dtype is only checked if it is used."""

    def __init__(self, file: File, offset: int, dtype: str, shape: Sequence[int]) -> None: ...

    @property
    def offset(self) -> int: ...

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> list[int]: ...

    def read(self, count: int) -> bytes:
        """So many of its first bytes."""

    def floats(self) -> list[float]:
        """The elements of a float32, float16 or bfloat16 tensor."""

class Math(enum.Enum):
    """With fast, attention may multiply in FP8."""

    exact = 0

    fast = 1

class CacheFormat:
    """How one layer stores its keys and values."""

    def __init__(self, *, dtype: str = 'fp8_e4m3', k_scales: Sequence[float] = [], v_scales: Sequence[float] = [], mixes_keys: bool = False) -> None: ...

    @property
    def dtype(self) -> str: ...

    @property
    def k_scales(self) -> list[float]: ...

    @property
    def v_scales(self) -> list[float]: ...

    @property
    def mixes_keys(self) -> bool: ...

class Trace:
    """Enough of one run to give the logits of every position."""

    @property
    def kernels(self) -> str: ...

class Comparison:
    """One position of a trial run."""

    @property
    def logprob(self) -> float:
        """Of the target."""

    @property
    def divergence(self) -> float:
        """KL(reference, trial), in nats."""

    @property
    def agrees(self) -> bool:
        """Both runs have the same likeliest token."""

    @property
    def predicts(self) -> bool:
        """The trial's likeliest token is the target."""

class Probe:
    """A model to measure. It keeps the GIL; Ctrl-C interrupts it."""

    def __init__(self, model: octavo._core.spec.ModelSpec, device: str, weights: Mapping[str, StoredTensor], max_length: int) -> None: ...

    def run(self, tokens: Sequence[int], cache_formats: Sequence[CacheFormat], math: Math = Math.exact) -> Trace:
        """Reads the tokens into a new cache."""

    def compare(self, reference: Trace, trial: Trace, targets: Sequence[int]) -> list[Comparison]:
        """The last positions of two runs, one for each target."""

    def stored(self, layer: int) -> list[float]:
        """
        What the last run stored, before scales: [K and V, KV heads, tokens, head_dim].
        """

    def peaks(self, layer: int) -> tuple[list[float], list[float]]:
        """The largest magnitudes among those, of K and of V, by head."""

    def weight_kinds(self) -> str: ...

def kv_bounds(model: octavo._core.spec.ModelSpec, weights: Mapping[str, StoredTensor]) -> list[tuple[list[float], list[float]]]:
    """
    For each layer, what no key and no value of each head can exceed, but for rounding.
    """

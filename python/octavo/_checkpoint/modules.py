"""A checkpoint's tensors by the names of the PyTorch modules that held them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from octavo._checkpoint.matrices import find_packing, is_packed, packed_names, plain_names
from octavo._checkpoint.quantization import Quantization
from octavo._core.model import StoredTensor
from octavo._core.spec import MatrixNames, Packing, Rounding, VectorSpec, WeightSpec

# Where the decoder and its output head lie: alone, and in two ways beside a vision tower.
_ROOTS = {
    "model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.language_model": "lm_head",
}


@dataclass(frozen=True)
class Weights:
    """A model's tensors, and how it is to hold them. There are none if they are not yet read."""

    tensors: Mapping[str, StoredTensor] = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"
    """Of all that is neither FP8 nor packed."""
    quantize: bool = False
    """The blocks' matrices become FP8, if they are not stored so."""
    rounding: Rounding = Rounding.none
    are_random: bool = False
    packed: Quantization | None = None
    """The checkpoint's description, if some of its matrices are packed."""

    @property
    def decoder(self) -> "Module":
        roots = (Module(self, root) for root in _ROOTS)
        found = (at for at in roots if at.find("embed_tokens.weight") or at.find("norm.weight"))
        return next(found, Module(self, "model"))

    @property
    def head(self) -> "Module":
        return Module(self, _ROOTS[self.decoder.path])

    def layer(self, index: int) -> "Module":
        return self.decoder / f"layers.{index}"


@dataclass(frozen=True)
class Module:
    """A prefix of tensors' names. `module / "child"` is one of its children."""

    weights: Weights
    path: str

    def __truediv__(self, child: str) -> "Module":
        return Module(self.weights, f"{self.path}.{child}")

    def find(self, name: str) -> StoredTensor | None:
        return self.weights.tensors.get(f"{self.path}.{name}")

    def either(self, *names: str) -> str:
        """The first of a tensor's or a child's spellings that is stored, or else the first."""
        stored = (name for name in names if self.find(name) or self.find(f"{name}.weight"))
        return next(stored, names[0])

    def has_weight(self) -> bool:
        return self.find("weight") is not None or self.is_packed()

    def is_packed(self) -> bool:
        """Whether its own weight is stored so."""
        packed = self.weights.packed
        return packed is not None and is_packed(self.weights.tensors, f"{self.path}.weight", packed)

    def vector(
        self, *names: str, offset: float = 0, factor: float = 1, is_interleaved: bool = False
    ) -> VectorSpec:
        tensors = [self._unpacked(name) for name in names]
        return VectorSpec(
            tensors=tensors, offset=offset, factor=factor, is_interleaved=is_interleaved
        )

    def norm(self, child: str, offset: float = 0) -> VectorSpec:
        return self.vector(f"{child}.weight", offset=offset)

    def bias(self, *children: str, is_interleaved: bool = False) -> VectorSpec:
        return self.vector(*(f"{child}.bias" for child in children), is_interleaved=is_interleaved)

    def linear(self, *children: str, is_interleaved: bool = False) -> WeightSpec:
        """Of a block. The children's rows follow one another."""
        names = [f"{self.path}.{child}.weight" for child in children]
        return self._block(names, is_interleaved=is_interleaved)

    def stack(
        self, name: str, *, is_interleaved: bool = False, is_transposed: bool = False
    ) -> WeightSpec:
        """A tensor whose first axis is the experts'. Packing undoes `is_transposed`."""
        return self._block([f"{self.path}.{name}"], True, is_interleaved, is_transposed)

    def wide(self) -> WeightSpec:
        """Its own weight, which is neither FP8 nor packed."""
        return WeightSpec(tensors=[MatrixNames(values=self._unpacked("weight"))])

    def as_stored(self, *children: str, is_interleaved: bool = False) -> WeightSpec:
        """Its own weight or its children's: not quantised on loading, nor their input rounded."""
        weights = dataclasses.replace(self.weights, quantize=False, rounding=Rounding.none)
        paths = [f"{self.path}.{child}" for child in children] or [self.path]
        names = [f"{path}.weight" for path in paths]
        return Module(weights, self.path)._block(names, is_interleaved=is_interleaved)

    def _unpacked(self, name: str) -> str:
        """The full name of a tensor that Octavo reads only in 16 or 32 bits."""
        tensor, packed = f"{self.path}.{name}", self.weights.packed
        if packed and is_packed(self.weights.tensors, tensor, packed):
            raise ValueError(
                f"{tensor.removesuffix('.weight')} is packed, which is not supported for an "
                "embedding, a router or a shared expert's gate; "
                "use a checkpoint that leaves it in 16 bits"
            )
        return tensor

    def _block(
        self,
        names: Sequence[str],
        is_stacked: bool = False,
        is_interleaved: bool = False,
        is_transposed: bool = False,
    ) -> WeightSpec:
        weights = self.weights
        tensors, packings = zip(*map(self._matrix, names), strict=True)
        for other, packing in zip(tensors, packings, strict=True):
            if packing != packings[0]:
                raise ValueError(
                    f"{tensors[0].values} and {other.values} are multiplied together, "
                    "but not quantised alike; use a checkpoint in which they are"
                )
        quantize = weights.quantize
        if weights.packed and weights.are_random:
            quantize = weights.packed.encoding_of(_paths(names[0])) == "fp8"
        return WeightSpec(
            tensors=tensors,
            is_stacked=is_stacked,
            quantize=quantize,
            rounding=weights.rounding,
            packing=packings[0],
            is_interleaved=is_interleaved,
            is_transposed=is_transposed and packings[0] is None,
        )

    def _matrix(self, weight: str) -> tuple[MatrixNames, Packing | None]:
        tensors, packed = self.weights.tensors, self.weights.packed
        if packed and (narrow := find_packing(tensors, weight, _paths(weight), packed)):
            return packed_names(tensors, weight, narrow), narrow.packing
        return plain_names(tensors, weight), None


def _paths(weight: str) -> list[str]:
    """Of its module, under each root: a config may spell that otherwise than the tensors do."""
    path = weight.removesuffix(".weight")
    if path in _ROOTS.values():
        return list(_ROOTS.values())
    own = max((root for root in _ROOTS if path.startswith(root)), key=len, default=None)
    return [root + path.removeprefix(own) for root in _ROOTS] if own else [path]

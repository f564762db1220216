"""A checkpoint's tensors by the names of the PyTorch modules that held them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from octavo._core.model import StoredTensor
from octavo._core.spec import MatrixNames, Rounding, VectorSpec, WeightSpec

# Where the decoder and its output head lie: alone, and in two ways beside a vision tower.
_ROOTS = {
    "model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.language_model": "lm_head",
}
# After a matrix's name. The second is a multiplier too, despite its name.
_SCALES = ("_scale", "_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")


@dataclass(frozen=True)
class Weights:
    """A model's tensors, and how it is to hold them. There are none if they are not yet read."""

    tensors: Mapping[str, StoredTensor] = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"
    """Of all that is not FP8."""
    quantize: bool = False
    """The blocks' matrices become FP8, if they are not stored so."""
    rounding: Rounding = Rounding.none
    are_random: bool = False

    @property
    def decoder(self) -> "Module":
        found = (root for root in _ROOTS if f"{root}.embed_tokens.weight" in self.tensors)
        return Module(self, next(found, "model"))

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

    def vector(self, *names: str, offset: float = 0) -> VectorSpec:
        return VectorSpec(tensors=[f"{self.path}.{name}" for name in names], offset=offset)

    def norm(self, child: str, offset: float = 0) -> VectorSpec:
        return self.vector(f"{child}.weight", offset=offset)

    def bias(self, *children: str) -> VectorSpec:
        return self.vector(*(f"{child}.bias" for child in children))

    def linear(self, *children: str) -> WeightSpec:
        """Of a block. The children's rows follow one another."""
        return self._block([f"{child}.weight" for child in children], is_stacked=False)

    def stack(self, name: str) -> WeightSpec:
        """A tensor whose first axis is the experts'."""
        return self._block([name], is_stacked=True)

    def wide(self) -> WeightSpec:
        """Its own weight, which is never FP8."""
        return WeightSpec(tensors=[MatrixNames(values=f"{self.path}.weight")])

    def as_stored(self) -> WeightSpec:
        """Its own weight, which is FP8 only if it is stored so, and whose input is not rounded."""
        return WeightSpec(tensors=[self._names("weight")])

    def _block(self, names: list[str], *, is_stacked: bool) -> WeightSpec:
        return WeightSpec(
            tensors=list(map(self._names, names)),
            is_stacked=is_stacked,
            quantize=self.weights.quantize,
            rounding=self.weights.rounding,
        )

    def _names(self, name: str) -> MatrixNames:
        tensors, values = self.weights.tensors, f"{self.path}.{name}"
        if values not in tensors or tensors[values].dtype != "fp8_e4m3":
            return MatrixNames(values=values)
        scales = [values + suffix for suffix in _SCALES if values + suffix in tensors]
        if not scales:
            raise ValueError(
                f"{values} is FP8, but the checkpoint has neither "
                f"{' nor '.join(values + suffix for suffix in _SCALES)}; "
                "check that its files are complete"
            )
        # x.weight goes with x.input_scale, and a bare tensor x with x_input_scale.
        stem = values.removesuffix("weight") if values.endswith(".weight") else f"{values}_"
        inputs = [stem + suffix for suffix in _INPUT_SCALES]
        input_scale = next((each for each in inputs if each in tensors), inputs[0])
        return MatrixNames(values=values, scales=scales[-1], input_scale=input_scale)

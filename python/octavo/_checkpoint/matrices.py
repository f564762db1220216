"""The tensors that hold one matrix, be it wide, FP8 or packed."""

from collections.abc import Mapping, Sequence

from octavo._checkpoint.quantization import Narrow, Quantization
from octavo._core.model import StoredTensor
from octavo._core.spec import MatrixNames

Tensors = Mapping[str, StoredTensor]

# After a matrix's name. The second is a multiplier too, despite its name.
_SCALES = ("_scale", "_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")


def _stem(weight: str) -> str:
    """x.weight goes with x.input_scale, and a bare tensor x with x_input_scale."""
    return weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"


def plain_names(tensors: Tensors, weight: str) -> MatrixNames:
    """Of a matrix that is not packed."""
    if weight not in tensors or tensors[weight].dtype != "fp8_e4m3":
        return MatrixNames(values=weight)
    scales = [weight + suffix for suffix in _SCALES if weight + suffix in tensors]
    if not scales:
        raise ValueError(
            f"{weight} is FP8, but the checkpoint has neither "
            f"{' nor '.join(weight + suffix for suffix in _SCALES)}; "
            "check that its files are complete"
        )
    inputs = [_stem(weight) + suffix for suffix in _INPUT_SCALES]
    input_scale = next((each for each in inputs if each in tensors), inputs[0])
    return MatrixNames(values=weight, scales=scales[-1], input_scale=input_scale)


def packed_names(tensors: Tensors, weight: str, narrow: Narrow) -> MatrixNames:
    """`weight` is what the matrix would be called if it were not packed."""
    stem, packing = _stem(weight), narrow.packing

    def optional(name: str, is_needed: bool) -> str:
        return stem + name if name and (is_needed or stem + name in tensors) else ""

    return MatrixNames(
        values=stem + narrow.values,
        scales=stem + narrow.scales,
        zero_points=optional(narrow.zero_points, packing.has_zero_points),
        column_groups=optional(narrow.column_groups, packing.is_reordered),
        factor=stem + narrow.factor,
    )


def is_packed(tensors: Tensors, weight: str, quantization: Quantization) -> bool:
    names = (_stem(weight) + narrow.values for narrow in quantization.packings)
    return any(name in tensors and tensors[name].dtype in ("int32", "uint8") for name in names)


def find_packing(
    tensors: Tensors, weight: str, paths: Sequence[str], quantization: Quantization
) -> Narrow | None:
    """The tensors say whether a matrix is packed, and the config says how.

    `paths` are those that the config may know its module by.
    """
    is_stored_packed = is_packed(tensors, weight, quantization)
    if weight in tensors and not is_stored_packed:
        return None
    if isinstance(listed := quantization.encoding_of(paths), Narrow):
        return listed
    if is_stored_packed and len(quantization.packings) > 1:
        raise ValueError(
            f"{weight.removesuffix('.weight')} is packed, but the config does not say in which of "
            "its formats; check that config.json belongs with these weights"
        )
    return quantization.packings[0] if is_stored_packed else None

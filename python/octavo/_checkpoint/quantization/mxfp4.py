"""MXFP4 as gpt-oss has it: only the experts' stacks are packed."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import Narrow, Quantization, matching, named
from octavo._core.spec import Code, CodeLayout, Packing, ScaleType


def read_mxfp4(scheme: Fields) -> Quantization:
    packing = Packing(
        code=Code.e2m1, layout=CodeLayout.row_blocks, group_columns=32, scale_type=ScaleType.e8m0
    )
    stacks = matching(scheme, r".*\.experts\.\w+$", Narrow(packing, "blocks", "scales"))
    return Quantization(
        "mxfp4", rules=[named(scheme.texts("modules_to_not_convert"), "wide"), stacks]
    )

"""What a checkpoint's description comes to: which module's weights are stored how."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from octavo._checkpoint.fields import Fields
from octavo._core.spec import Code, Packing, Rounding

WAY_OUT = (
    "use a checkpoint in FP8, AWQ, GPTQ, W4A16, W8A16, MXFP4 or NVFP4, "
    'or the 16-bit one with quantization="fp8"'
)
BLOCK = [128, 128]
_GROUP_MULTIPLE = 16


class Narrow(NamedTuple):
    """A packing, and what its tensors are called within their module."""

    packing: Packing
    values: str
    scales: str
    zero_points: str = ""
    column_groups: str = ""
    factor: str = ""


Encoding = Narrow | Literal["fp8", "wide"]


class Rule(NamedTuple):
    modules: re.Pattern[str]
    """Matches the start of their paths."""
    encoding: Encoding


@dataclass(frozen=True)
class Quantization:
    method: str
    """As the `quantization` option spells it."""
    rounding: Rounding = Rounding.none
    """Of the activations that meet FP8 weights."""
    rules: Sequence[Rule] = ()
    """The first that matches a module holds. A checkpoint with only FP8 needs none."""

    @functools.cached_property
    def packings(self) -> list[Narrow]:
        found: list[Narrow] = []
        for _, encoding in self.rules:
            if isinstance(encoding, Narrow) and encoding not in found:
                found.append(encoding)
        return found

    def encoding_of(self, paths: Sequence[str]) -> Encoding:
        """Of a module that goes by any of these paths."""
        matching = (rule for rule in self.rules if any(map(rule.modules.match, paths)))
        return next((rule.encoding for rule in matching), "wide")


def everywhere(encoding: Encoding) -> Rule:
    return Rule(re.compile(""), encoding)


def named(names: Iterable[str], encoding: Encoding) -> Rule:
    """For the modules with these paths or ends of paths, and all within them. `*` is any text."""
    spelled = any_of(name.strip(".") for name in names)
    return Rule(re.compile(rf"(.*\.)?{spelled}(\.|$)"), encoding)


def any_of(paths: Iterable[str]) -> str:
    """A pattern that branches at each dot, so it stays quick if a config lists every expert."""
    tails: dict[str, list[str]] = {}
    for path in paths:
        head, dot, tail = path.partition(".")
        tails.setdefault(head + dot, []).append(tail)
    branches = [
        re.escape(head).replace(r"\*", ".*") + (any_of(rest) if head.endswith(".") else "")
        for head, rest in tails.items()
    ]
    return f"(?:{'|'.join(branches or ['(?!)'])})"


def matching(scheme: Fields, pattern: str, encoding: Encoding) -> Rule:
    try:
        return Rule(re.compile(pattern), encoding)
    except re.error as error:
        scheme.fail(f"{pattern!r} is not a regular expression ({error})")


def integer_code(scheme: Fields, key: str) -> Code:
    codes = {4: Code.int4, 8: Code.int8}
    if scheme.integer(key) not in codes:
        scheme.refuse(key, "integer weights must have 4 or 8 bits")
    return codes[scheme.integer(key)]


def group_columns(scheme: Fields, key: str) -> int:
    """0 stands for a whole row, which configs write as -1."""
    size = scheme.integer(key, least=-1)
    if size != -1 and (size == 0 or size % _GROUP_MULTIPLE):
        scheme.refuse(
            key, f"a group must be a multiple of {_GROUP_MULTIPLE} columns, or -1 for all"
        )
    return max(size, 0)


def require_e4m3(numbers: Fields) -> None:
    kind, bits = numbers.text("type", "int"), numbers.integer("num_bits", 8)
    if (kind, bits) != ("float", 8):
        numbers.fail(f"{bits}-bit {kind} quantisation is not supported here; {WAY_OUT}")
    if not numbers.flag("symmetric", True):
        numbers.refuse("symmetric", "FP8 has no zero points")

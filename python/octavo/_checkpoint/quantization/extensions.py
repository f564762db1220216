"""What GPTQModel and AutoRound add to the configs of GPTQ and AWQ alike."""

from collections.abc import Callable

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import Narrow, Rule, everywhere, matching, named

# Each stands for work on a layer's input or output, without which the weights give wrong answers.
_EXTRA_WORK = ("adapter", "rotation", "rotation_config", "spinquant_config")


def require_plain(scheme: Fields) -> None:
    for key in _EXTRA_WORK:
        if scheme.get(key):
            scheme.refuse(key, "use a checkpoint without adapters or rotations")
    if scheme.get("activation"):
        scheme.refuse("activation", "these weights run with 16-bit activations")
    if scheme.integer("act_bits", 16) < 16:
        scheme.refuse("act_bits", "these weights run with 16-bit activations")
    if scheme.text("pack_dtype", "int32").removeprefix("torch.") != "int32":
        scheme.refuse("pack_dtype", "the weights must be packed in int32")


def changed(scheme: Fields, changes: Fields) -> Fields:
    """The settings of a module that has some of its own."""
    given = {key: value for key, value in changes.values.items() if value is not None}
    return Fields({**scheme.values, **given}, changes.source)


def dynamic_rules(scheme: Fields, read_narrow: Callable[[Fields], Narrow]) -> list[Rule]:
    """Each key of `dynamic` is a pattern of modules, which `-:` spares and `+:` gives settings."""
    usual = everywhere(read_narrow(scheme))
    spared = scheme.texts("modules_to_not_convert") + ["lm_head"] * (not scheme.flag("lm_head"))
    rules, dynamic = [named(spared, "wide")], scheme.nested("dynamic")
    for key in dynamic.values:
        if key.startswith("-:"):
            rules.append(matching(dynamic, key[2:], "wide"))
        else:
            own = read_narrow(changed(scheme, dynamic.nested(key)))
            rules.append(matching(dynamic, key.removeprefix("+:"), own))
    return [*rules, usual]

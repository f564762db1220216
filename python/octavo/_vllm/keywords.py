"""vLLM's options as keywords, such as `LLM(..., async_scheduling=True)`."""

import difflib
from collections.abc import Collection

from octavo._vllm.rules import RULES, SUPPORTED, announce_no_effect

# vLLM's engine takes these of the server's flags too.
_ONLY_FOR_A_SERVER = ("disable_log_stats", "served_model_name")


def judge_keyword(name: str, value: object, known: Collection[str]) -> None:
    """For a keyword that is not among `known`. Raises TypeError unless it changes nothing."""
    flag = name.replace("_", "-")
    if rule := RULES.get(flag):
        if _is_unset(value):
            return
        if rule.refuses(value):
            raise TypeError(f"the option {rule.refusal(name)}")
        rule.announce(name)
    elif name in _ONLY_FOR_A_SERVER:
        announce_no_effect(name, "there is no server")
    elif flag in SUPPORTED:
        if not _is_unset(value):
            raise TypeError(f"the option {name} is not supported here: it is for `octavo serve`")
    else:
        names = [*known, *(each.replace("-", "_") for each in RULES)]
        similar = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
        way_out = f"did you mean {similar[0]}?" if similar else "leave it out"
        raise TypeError(f"the option {name} is not supported; {way_out}")


def refuse_adapter(lora_request: object) -> None:
    """vLLM's `generate` takes it, and scripts pass it even when it is unused."""
    if lora_request is not None:
        raise TypeError(RULES["enable-lora"].refusal("lora_request"))


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, Collection) and not value)

"""A schema's regexes that llguidance cannot enforce."""

import importlib
import json
import re

_REGEX_PARTS = re.compile(r"\[(?:\\.|[^]\\])*]|(\(\?<?[=!]|\\[1-9bBk])|\\.", re.DOTALL)
_MAX_COMPARED = 16


def looks_around(regex: str) -> bool:
    """Whether it has look-around, a word boundary or a back-reference."""
    return any(_REGEX_PARTS.findall(regex))


class NamePatterns:
    """Judges one schema's `patternProperties`."""

    def __init__(self) -> None:
        self._compared = 0
        self._overlaps: dict[tuple[str, ...], bool] = {}

    def are_refused(self, by_regex: object) -> bool:
        """Comparing regexes is slow, so those past the first few are left for the compiler."""
        regexes = tuple(by_regex) if isinstance(by_regex, dict) else ()
        if any(map(looks_around, regexes)):
            return True
        if regexes not in self._overlaps and 1 < len(regexes) <= _MAX_COMPARED - self._compared:
            self._compared += len(regexes)
            self._overlaps[regexes] = _overlap(regexes)
        return self._overlaps.get(regexes, False)


def _overlap(regexes: tuple[str, ...]) -> bool:
    schema = {"type": "object", "patternProperties": dict.fromkeys(regexes, True)}
    matcher = importlib.import_module("llguidance").LLMatcher
    return "disjoint" in matcher.validate_grammar(f"start: %json {json.dumps(schema)}")

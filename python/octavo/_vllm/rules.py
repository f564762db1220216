"""The table's entries, as rules that a flag or a keyword is judged by."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from octavo._log import show_log_by_default
from octavo._vllm import table

_log = logging.getLogger("octavo")


@dataclass(frozen=True)
class Rule:
    """For one of vLLM's options that Octavo does not have."""

    name: str
    takes: Literal["nothing", "one", "several"]
    is_refused: bool
    reason: str
    harmless: tuple[str, ...]
    """The values with which a refused option asks for what Octavo does anyway."""

    def refuses(self, value: object) -> bool:
        if not self.is_refused or (self.takes == "nothing" and value is False):
            return False
        text = f"{value:g}" if isinstance(value, float) else str(value)
        return text not in self.harmless

    def refusal(self, spelling: str) -> str:
        others = f" with any value but {' or '.join(self.harmless)}" if self.harmless else ""
        return f"{spelling} is not supported{others}: {self.reason}"

    def announce(self, spelling: str) -> None:
        """For an option that is accepted."""
        reason = "Octavo always works so" if self.is_refused else self.reason
        announce_no_effect(spelling, reason)


def announce_no_effect(spelling: str, reason: str) -> None:
    show_log_by_default()
    _log.info("%s changes nothing: %s", spelling, reason)


def _rules(groups: Mapping[str, str], *, is_refused: bool) -> Iterator[Rule]:
    for reason, entries in groups.items():
        for entry in entries.split():
            match entry.partition("="):
                case name, "", _:
                    yield Rule(name, "nothing", is_refused, reason, ())
                case name, _, "...":
                    yield Rule(name, "several", is_refused, reason, ())
                case name, _, values:
                    harmless = tuple(values.split("|")) if values else ()
                    yield Rule(name, "one", is_refused, reason, harmless)


RULES = {
    rule.name: rule
    for rule in (
        *_rules(table.NO_EFFECT, is_refused=False),
        *_rules(table.REFUSED, is_refused=True),
    )
}
SUPPORTED = frozenset(" ".join(table.SUPPORTED.values()).split())

"""A grammar in Lark, as it is being written."""

from collections.abc import Iterable, Mapping

from octavo._checks import BadInput
from octavo._text import grammar_limits

_MAX_STEPS = 2**19


class Rules:
    def __init__(self, named: Mapping[str, str] | None = None) -> None:
        self.named = dict(named or {})
        self.unenforced: dict[str, set[str]] = {}
        """By tool, the keywords that this syntax's grammar cannot hold it to."""
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0
        self._steps = 0

    def define(self, name: str, expression: str) -> None:
        self._size += len(name) + len(expression)
        grammar_limits.check_source_size(self._size)
        self.named[name] = expression

    def reserve(self, stem: str = "rule") -> str:
        """A name for a rule that may refer to itself. It allows nothing until it is defined."""
        name = f"{stem}{len(self.named)}"
        self.named[name] = name
        return name

    def rule(self, expression: str) -> str:
        return self._name("rule", expression)

    def terminal(self, expression: str) -> str:
        """Only a terminal can hold `&` and `~`. It cannot hold a token or a rule."""
        return self._name("TERM", expression)

    def terminals(self) -> dict[str, str]:
        return {name: expression for name, expression in self.named.items() if name.isupper()}

    def spend(self, steps: int) -> None:
        """Counts the work of expanding schemas, which can be exponential in their size."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise BadInput(
                f"writing the schemas in this model's syntax takes more than {_MAX_STEPS} steps; "
                "use fewer anyOf within allOf, or fewer tools"
            )

    def _name(self, stem: str, expression: str) -> str:
        if (stem, expression) not in self._names:
            self._names[stem, expression] = name = self.reserve(stem)
            self.define(name, expression)
        return self._names[stem, expression]


def either(options: Iterable[str | None]) -> str | None:
    """None stands for an expression that nothing matches."""
    kept = dict.fromkeys(option for option in options if option is not None)
    return f"({' | '.join(kept)})" if kept else None

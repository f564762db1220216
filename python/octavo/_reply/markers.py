"""A syntax's markers, as one tokenizer has them."""

from collections.abc import Iterable, Mapping

from octavo._text import lark
from octavo._text.markup import FLAG


class Marker:
    """A token, if the tokenizer has one of this name. The name spelt out is then only text."""

    def __init__(self, name: str, tokens: Mapping[str, int], *, may_be_spelt: bool = False) -> None:
        self.name = name
        self.token = tokens.get(name)
        self.is_flagged = self.token is not None and not may_be_spelt
        self.word = FLAG + name if self.is_flagged else name
        """As the parser sees it."""
        self.rule = lark.literal(name) if self.token is None else lark.token(self.token)
        """As a grammar names it."""

    def text_before(self) -> str:
        """A terminal's expression for any text in which the parser would not see this marker."""
        return lark.ANY_TEXT if self.is_flagged else lark.text_without(self.name)


class MissingTokens(ValueError):
    pass


def required(tokens: Mapping[str, int], *names: str) -> list[Marker]:
    if missing := [name for name in names if name not in tokens]:
        raise MissingTokens(" and ".join(missing))
    return [Marker(name, tokens) for name in names]


def by_id(markers: Iterable[Marker]) -> dict[int, str]:
    """The names of those that a stream must flag."""
    return {m.token: m.name for m in markers if m.is_flagged and m.token is not None}

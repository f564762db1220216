"""Keeping a special token's name as text, where a message holds it and not the template.

Before a template sees a message, a mark is put inside each such name. The names that are still
whole in its output are the template's own. Those alone become tokens.
"""

import functools
import itertools
import os
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER

# Digits pass unchanged through every filter that templates use, such as `upper` and `tojson`.
_MARK = f"{secrets.randbelow(10**16):016}"
_THEN_MARK = rf"\g<0>{_MARK}"


def is_quoted(text: str) -> bool:
    return _MARK in text


def unquote(text: str) -> str:
    return text.replace(_MARK, "")


def loose_openers(template: str) -> re.Pattern[str] | None:
    """The brackets to mark as well, if the template can cut text out of the middle of a message.

    What is left could spell a name. The tags that the template may look for stay whole.
    """
    if "replace" not in template and not ("split" in template and "join" in template):
        return None
    tags = {THINK_OPENER, THINK_CLOSER, *re.findall(r"<[^\s<>]+>|\[[^\s\[\]]+]", template)}
    return re.compile(rf"(?!{_any_of(tags)})[<\[]")


class Quoter:
    def __init__(self, backend: tokenizers.Tokenizer, special_ids: Collection[int]) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        key = secrets.token_hex(8)
        self._aliases = {self._added[id_].content: f"<{key}{id_}>" for id_ in special_ids}
        """Other names for the special tokens, which no user can know."""
        self._names = re.compile(_any_of(self._aliases))
        all_but_thoughts = self._aliases.keys() - {THINK_OPENER, THINK_CLOSER}
        self._first_letters = {
            may_think: re.compile(f"(?={_any_of(names)}).", re.DOTALL)
            for may_think, names in ((False, self._aliases.keys()), (True, all_but_thoughts))
        }

    def quote(self, value: Any, may_think: bool, openers: re.Pattern[str] | None) -> Any:
        """A copy of JSON-like data. If `may_think`, a thought's tags are left to be tokens."""
        if isinstance(value, str):
            marked = self._first_letters[may_think].sub(_THEN_MARK, value)
            return openers.sub(_THEN_MARK, marked) if openers else marked
        if isinstance(value, Mapping):
            return {
                self.quote(key, may_think, openers): self.quote(each, may_think, openers)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.quote(each, may_think, openers) for each in value]
        return value

    def without_idle_marks(self, text: str) -> str:
        """If none of its marks is inside a name, the text can be tokenised as any other is."""
        if not is_quoted(text):
            return text
        plain = unquote(text)
        return plain if self._names.findall(plain) == self._names.findall(text) else text

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        backend, real_ids = self._by_alias
        aliased = unquote(self._names.sub(lambda name: self._aliases[name[0]], text))
        (encoding,) = backend.encode_batch_fast([aliased], add_special_tokens=add_special_tokens)
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [id_ if is_added else real_ids.get(id_, id_) for id_, is_added in pairs]

    @functools.cached_property
    def _by_alias(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows special tokens by their aliases alone, and its ids' real ones."""
        twin = tokenizers.Tokenizer(self._backend.model)  # They share the vocabulary.
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(twin, stage, getattr(self._backend, stage))
        tokens = {id_: self._renamed(token) for id_, token in self._added.items()}
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): id_ for id_, token in tokens.items()}

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if (alias := self._aliases.get(token.content)) is None:
            return token
        return tokenizers.AddedToken(
            alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
        )


def _any_of(words: Collection[str]) -> str:
    """A regex for the longest of `words`. It is a trie, since there may be thousands."""
    if not words:
        return "(?!)"
    stem = os.path.commonprefix(list(words))  # noqa: RUF071 (these are no paths)
    rests = sorted(word[len(stem) :] for word in words if word != stem)
    branches = [_any_of(list(group)) for _, group in itertools.groupby(rests, lambda r: r[0])]
    ending = f"(?:{'|'.join(branches)}){'?' if stem in words else ''}" if branches else ""
    return re.escape(stem) + ending

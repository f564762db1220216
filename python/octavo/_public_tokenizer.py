"""What `get_tokenizer` returns: the part of transformers' tokenizer that scripts use."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo import _checks
from octavo._text.chat import ChatOptions
from octavo._text.messages import Message, conversations_in
from octavo._text.quoting import unquote
from octavo._text.tokenizer import Tokenizer

_ROLES = ("bos", "eos", "pad", "unk")
_NEEDS_TRANSFORMERS = ("return_tensors", "padding", "truncation", "max_length")


class Encoding(dict[str, Any]):
    def __init__(self, rows: list[list[int]], *, is_batch: bool) -> None:
        masks = [[1] * len(row) for row in rows]
        self.input_ids = rows if is_batch else rows[0]
        self.attention_mask = masks if is_batch else masks[0]
        super().__init__(vars(self))


class PublicTokenizer:
    """It also has `bos_token`, `eos_token`, `pad_token` and `unk_token`, each with its `_id`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend
        self.vocab_size = self._backend.get_vocab_size(with_added_tokens=False)
        for role in _ROLES:
            name = tokenizer.named_tokens.get(f"{role}_token")
            setattr(self, f"{role}_token", name)
            setattr(self, f"{role}_token_id", name and self._backend.token_to_id(name))

    @property
    def chat_template(self) -> str | None:
        return self._tokenizer.chat_template.default_source

    @chat_template.setter
    def chat_template(self, _: str) -> None:
        raise AttributeError("chat_template is the model's; pass chat_template= to each call")

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        texts = [text] if isinstance(text, str) else list(text)
        rows = self._tokenizer.encode(texts, add_special_tokens=add_special_tokens)
        return Encoding(rows, is_batch=not isinstance(text, str))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = _checks.token_ids("token_ids", [token_ids] if type(token_ids) is int else token_ids)
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Sequence[int | Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False)))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        found = self._backend.token_to_id(tokens)
        return vars(self)["unk_token_id"] if found is None else found

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        name_of = self._backend.id_to_token
        return name_of(ids) if isinstance(ids, int) else list(map(name_of, ids))

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """In the ids, a special token's name in a message is text. A string cannot show that."""
        if asked := [name for name in _NEEDS_TRANSFORMERS if variables.pop(name, None)]:
            raise TypeError(f"{asked[0]} is not supported; use transformers' own tokenizer for it")
        options = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, variables
        )
        conversations = conversations_in(conversation)
        is_batch = conversations is conversation
        texts = [self._tokenizer.chat_template.render(each, options) for each in conversations]
        if not tokenize:
            return list(map(unquote, texts)) if is_batch else unquote(texts[0])
        rows = self._tokenizer.encode_rendered(texts, add_special_tokens=False)
        encoding = Encoding(rows, is_batch=is_batch)
        return encoding if return_dict else encoding.input_ids

"""A model's tokenizer: text to ids, and each id to the bytes that it adds to a text."""

import re
from collections.abc import Callable, Iterable, Sequence

import tokenizers

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._checks import BadInput
from octavo._text.chat import ChatTemplate
from octavo._text.quoting import Quoter, is_quoted, unquote

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Pieces(dict[int, bytes]):
    """Each token's bytes, worked out on first use. A text is its tokens' bytes, read as UTF-8."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._spell(token)
        return piece

    def text(self, tokens: Iterable[int]) -> str:
        """What `tokens` add to a text that has begun."""
        return b"".join(map(self.__getitem__, tokens)).decode(errors="replace")


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self.backend = _load_backend(files)
        config = files.fields("tokenizer_config.json")
        _add_listed_tokens(self.backend, config)
        named = _named_tokens(files.fields("special_tokens_map.json")) | _named_tokens(config)
        self.named_tokens = named

        end = self.backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.end_token_ids = [] if end is None else [end]

        added = self.backend.get_added_tokens_decoder().items()
        special = {id_ for id_, token in added if token.special or token.content in named.values()}
        self.markers = {t.content: id_ for id_, t in added if id_ in special or _is_tag(t.content)}
        """The ids of the tokens that are markup and not text, such as `<think>`, by name."""
        self.special_ids = frozenset(special)
        self._quoter = Quoter(self.backend, special)
        self.chat_template = ChatTemplate(files, config, named, self._quoter)
        self._drops_first_space = _drops_first_space(self.backend)
        self.spell = spell = _speller(self.backend)
        """A token's bytes, worked out afresh."""
        self._all_pieces = Pieces(spell)
        self._plain_pieces = Pieces(lambda token: b"" if token in special else spell(token))

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            _check_unicode(text)
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_rendered(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        """For what `chat_template` renders. The special tokens that it has quoted stay text."""
        usual = [text for text in texts if not is_quoted(text)]
        encoded = iter(self.encode(usual, add_special_tokens=add_special_tokens))

        def encode_quoted(text: str) -> list[int]:
            _check_unicode(unquote(text))
            return self._quoter.encode(text, add_special_tokens=add_special_tokens)

        return [encode_quoted(text) if is_quoted(text) else next(encoded) for text in texts]

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool) -> str:
        """The text that begins with `tokens`."""
        shares = self.decode_each(tokens, skip_special_tokens=skip_special_tokens)
        return b"".join(shares).decode(errors="replace")

    def decode_each(self, tokens: Iterable[int], *, skip_special_tokens: bool) -> list[bytes]:
        """Each token's share of the text that begins with them."""
        shares = list(map(self.pieces(skip_special_tokens=skip_special_tokens).__getitem__, tokens))
        first = next((place for place, share in enumerate(shares) if share), None)
        if self._drops_first_space and first is not None:
            shares[first] = shares[first].removeprefix(b" ")
        return shares

    def align(self, tokens: Iterable[int], text: str) -> list[bytes]:
        """Each token's share of the `text` that it came from, which lacks an added BOS or space."""
        data, start, shares = text.encode(), 0, []
        for token in tokens:
            piece = self._all_pieces[token]
            if not data.startswith(piece, start):
                piece = self._plain_pieces[token].removeprefix(b" ")
            shares.append(data[start : start + len(piece)])
            start += len(piece)
        return shares

    def pieces(self, *, skip_special_tokens: bool) -> Pieces:
        return self._plain_pieces if skip_special_tokens else self._all_pieces


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadInput(
            f"a prompt is not valid Unicode at character {error.start}; pass it as UTF-8"
        ) from None


def _is_tag(name: str) -> bool:
    return re.fullmatch(r"<.*>|\[/?[A-Z_]+]", name, re.DOTALL) is not None


def _load_backend(files: ModelFiles) -> tokenizers.Tokenizer:
    path = files.require(
        "tokenizer.json", "name another source with tokenizer=, or set skip_tokenizer_init"
    )
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path} cannot be read ({error}); download it again") from None
    # Some files keep these from training, and would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: Fields) -> None:
    """Fine-tuned models sometimes list their new tokens in tokenizer_config.json alone."""
    listed = config.nested("added_tokens_decoder")
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for id_ in sorted(listed.values, key=lambda digits: (len(digits), digits)):
        entry = listed.nested(id_)
        content = entry.text("content")
        if content not in known:
            options = {name: entry.flag(name) for name in _ADDED_TOKEN_OPTIONS}
            backend.add_tokens([tokenizers.AddedToken(content, **options)])


def _named_tokens(config: Fields) -> dict[str, str]:
    """`bos_token` and its like, each saved as a string or as an object with `content`."""
    saved = {key: value for key, value in config.values.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in saved.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _decoder(backend: tokenizers.Tokenizer) -> Callable[[list[str]], str]:
    return " ".join if backend.decoder is None else backend.decoder.decode


def _drops_first_space(backend: tokenizers.Tokenizer) -> bool:
    """SentencePiece puts a space before a text, and word-level tokenizers before every word."""
    decode = _decoder(backend)
    return decode(["▁a"]) == "a" or decode(["a", "a"]) == "a a"


def _speller(backend: tokenizers.Tokenizer) -> Callable[[int], bytes]:
    """The library decodes to text, which loses the tokens that hold part of a character."""
    decode = _decoder(backend)
    byte_of = _byte_level_alphabet() if decode(["Ã©"]) == "é" else {}
    has_byte_fallback = decode(["<0x41>"]) == "A"
    added = backend.get_added_tokens_decoder()

    def spell(token: int) -> bytes:
        name: str | None = backend.id_to_token(token)
        if name is None:  # The model's vocabulary is padded past the tokenizer's.
            return b""
        if byte_of:
            is_literal = token in added or not all(letter in byte_of for letter in name)
            return name.encode() if is_literal else bytes(byte_of[letter] for letter in name)
        if has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decoded after another token, because SentencePiece drops a text's first space.
        return decode(["a", name]).removeprefix("a").encode()

    return spell


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves; the others take U+0100 onwards, in order."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = {letter: ord(letter) for letter in letters if ord(letter) < 256}
    others = (byte for byte in range(256) if chr(byte) not in printable)
    return printable | dict(zip(letters[len(printable) :], others, strict=True))

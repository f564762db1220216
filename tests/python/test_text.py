"""The tokenizer, and decoding as tokens arrive."""

import functools

import checkpoints
import pytest
import tokenizers
from checkpoints import BOS, EOS, VOCAB_SIZE
from running import one_line_error

from octavo._checkpoint.files import locate
from octavo._text.markup import Markup
from octavo._text.stream import TextStream
from octavo._text.thoughts import Thinking, ThoughtSplitter
from octavo._text.tokenizer import Tokenizer

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

TEXTS = st.text("the ca你好世界é🙂🙃\n\ufffd", max_size=30)
STOPS = st.lists(st.text("the 你好🙂", min_size=1, max_size=3), max_size=3)
repeatable = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    checkpoints.save_tokenizer(folder, getattr(checkpoints, f"{request.param}_tokenizer")())
    return Tokenizer(locate(folder))


def stream(pieces, tokens, *options, **keywords):
    text, deltas = TextStream(pieces, *options, **keywords), []
    for token in tokens:
        if text.stop is None:
            deltas.append(text.push(token))
    return [*deltas, text.flush()], text.stop


@repeatable
@hypothesis.given(text=TEXTS)
def test_text_comes_back_in_whole_characters(tokenizer, text):
    (tokens,) = tokenizer.encode([text])
    pieces = tokenizer.pieces(skip_special_tokens=True)
    deltas, _ = stream(pieces, tokens)
    # SentencePiece begins a text with a space, which a continuation must keep.
    assert "".join(deltas) == pieces.text(tokens) in (text, " " + text)


@repeatable
@hypothesis.given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30), skip=st.booleans())
def test_deltas_of_any_ids_join_to_the_unstreamed_text(tokenizer, tokens, skip):
    pieces = tokenizer.pieces(skip_special_tokens=skip)
    assert "".join(stream(pieces, tokens)[0]) == pieces.text(tokens)


@repeatable
@hypothesis.given(text=TEXTS, stops=STOPS, include=st.booleans())
def test_text_ends_at_the_stop_string_that_is_complete_first(tokenizer, text, stops, include):
    (tokens,) = tokenizer.encode([text])
    pieces = tokenizer.pieces(skip_special_tokens=True)
    expected, met = pieces.text(tokens), None
    for end in range(len(expected) + 1):
        if met := max(filter(expected[:end].endswith, stops), key=len, default=None):
            expected = expected[: end if include else end - len(met)]
            break
    deltas, stop = stream(pieces, tokens, stops, include_stop=include)
    assert ("".join(deltas), stop) == (expected, met)


def test_a_stop_string_met_too_early_is_not_met_later():
    text = TextStream({0: b"ab", 1: b"c"}, ["ab", "long"])
    assert text.push(0, may_stop=False) + text.push(1) + text.flush() == "abc"
    assert text.stop is None


def test_special_and_unknown_ids(tokenizer):
    assert tokenizer.end_token_ids == [EOS]
    assert tokenizer.pieces(skip_special_tokens=True).text([BOS, VOCAB_SIZE - 1, EOS]) == ""
    assert tokenizer.pieces(skip_special_tokens=False).text([BOS, VOCAB_SIZE - 1, EOS]) == "<s></s>"


def test_metaspace_decoders_keep_a_continuations_space(tmp_path):
    backend = checkpoints.sentencepiece_tokenizer()
    backend.decoder = tokenizers.decoders.Metaspace()
    checkpoints.save_tokenizer(tmp_path, backend)
    pieces = Tokenizer(locate(tmp_path)).pieces(skip_special_tokens=True)
    assert pieces.text(map(backend.token_to_id, ["▁the", "▁t", "at"])) == " the tat"


def test_saved_truncation_and_padding_are_dropped(tmp_path):
    backend = checkpoints.byte_level_tokenizer()
    expected = backend.encode("x" * 20).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=32)
    checkpoints.save_tokenizer(tmp_path, backend)
    assert Tokenizer(locate(tmp_path)).encode(["x" * 20]) == [expected]


def test_tokens_listed_only_in_the_tokenizers_config(model_copy):
    size = checkpoints.byte_level_tokenizer().get_vocab_size()
    listed = {str(size): {"content": "<|é|>", "special": True}}
    checkpoints.edit_json(model_copy / "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = Tokenizer(locate(model_copy))
    assert tokenizer.encode(["<|é|>"]) == [[BOS, size]]
    assert tokenizer.pieces(skip_special_tokens=False).text([size]) == "<|é|>"


def test_a_lone_surrogate(tokenizer):
    with one_line_error(ValueError, "Unicode", "character 2"):
        tokenizer.encode(["ab\udcff"])


def test_the_real_tokenizer_matches_transformers(hub_model):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer(locate(hub_model)), AutoTokenizer.from_pretrained(hub_model)
    text = "Grüße, 世界! 👩‍👩‍👧  two spaces\n\tand<|im_end|> a tab."
    assert ours.encode([text]) == [theirs.encode(text)]
    every_token = list(range(len(theirs)))
    for skip in (False, True):
        expected = theirs.decode(every_token, skip_special_tokens=skip)
        assert ours.pieces(skip_special_tokens=skip).text(every_token) == expected


@repeatable
@hypothesis.given(text=TEXTS)
def test_a_whole_text_comes_back_as_it_was(tokenizer, text):
    (tokens,) = tokenizer.encode([text])
    assert tokenizer.decode(tokens, skip_special_tokens=True) == text
    assert b"".join(tokenizer.align(tokens, text)) == text.encode()


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("MAY_BEGIN", " <think>Q:\n</think>\n\nA\nQ:", " <think>Q:\n</think>\n\nA"),
        ("HAS_BEGUN", "Q:</think>\nA Q:", "Q:</think>\nA "),
        ("MAY_BEGIN", " <thinQ:", " <thin"),
        ("MAY_BEGIN", "<thin", "<thin"),
        ("MUST_BEGIN", "Q:</think>A Q:", "Q:</think>A "),
        ("OFF", "<think>Q:", "<think>"),
    ],
)
def test_stop_strings_are_sought_after_the_thought(thinking, text, expected):
    splitter = functools.partial(ThoughtSplitter, Thinking[thinking], "<think>", "</think>", 2)
    for size in range(1, len(text) + 1):
        pieces = dict(enumerate(text[i : i + size].encode() for i in range(0, len(text), size)))
        deltas, _ = stream(pieces, pieces, ["Q:", "\n"], markup=Markup(make_splitter=splitter))
        assert "".join(deltas) == expected


@repeatable
@hypothesis.given(text=TEXTS, stops=STOPS)
def test_text_is_held_back_only_while_it_may_begin_a_stop_string(text, stops):
    text_stream, sent = TextStream(dict(enumerate(map(str.encode, text))), stops), ""
    for place in range(len(text)):
        sent += text_stream.push(place)
        if text_stream.stop is not None:
            break
        held = text[len(sent) : place + 1]
        assert not held or any(stop.startswith(held) for stop in stops)

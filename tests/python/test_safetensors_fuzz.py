"""Whatever a header holds, a model loads, or is refused in one line."""

import json
import math
import os
from dataclasses import dataclass

import pytest
from checkpoints import save_safetensors, tiny_weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from running import load, one_line_error

from octavo._checkpoint.files import locate
from octavo._checkpoint.weights import open_weights

fuzz = settings(
    max_examples=int(os.environ.get("OCTAVO_FUZZ_EXAMPLES", "150")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1}
NAMES = list(tiny_weights())
SIZES = st.sampled_from([-1, 0, 1, 32, 64, 384, 2**31, 2**63 - 1, 2**64, 10**400]) | st.integers()
TYPES = ["F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "float32", "fp8_e4m3", "\ud800", "\n"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4) | SIZES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
CHANGES = st.one_of(
    st.tuples(st.just("dtype"), st.sampled_from(TYPES) | VALUES),
    st.tuples(st.sampled_from(["shape", "data_offsets"]), st.lists(SIZES, max_size=4) | VALUES),
)


@dataclass(repr=False)
class Intact:
    header: bytes
    data: bytes


@pytest.fixture(scope="module")
def intact(tiny_model):
    content = (tiny_model / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return Intact(content[8:end], content[end:])


def check(folder, content):
    path = folder / "model.safetensors"
    path.unlink()
    path.write_bytes(content)
    try:
        load(folder, kv_cache_dtype="fp8", skip_tokenizer_init=True)
    except ValueError as error:
        assert type(error) is ValueError
        assert "\n" not in str(error)
        assert "model." in str(error)  # The file's name, or a tensor's.
    else:
        for each in open_weights(locate(folder)).values():
            size = ELEMENT_BYTES.get(each.dtype, 0) * math.prod(each.shape)
            assert each.offset + size <= len(content)


def framed(header, data):
    return len(header).to_bytes(8, "little") + header + data


@fuzz
@given(
    st.lists(st.tuples(st.sampled_from([*NAMES, "other", "a\nb", "\ud800"]), CHANGES), max_size=3)
)
def test_changed_entries(model_copy, intact, changes):
    header = json.loads(intact.header)
    for name, (key, value) in changes:
        header.setdefault(name, {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]})[key] = value
    check(model_copy, framed(json.dumps(header).encode(), intact.data))


@fuzz
@given(st.data())
def test_changed_bytes(model_copy, intact, data):
    content = bytearray(framed(intact.header, intact.data))
    places = st.integers(0, 8 + len(intact.header))
    pieces = st.binary(max_size=3) | st.text('0123456789-,[]{}"e', max_size=3).map(str.encode)
    for place, piece in data.draw(st.lists(st.tuples(places, pieces), max_size=3)):
        content[place : place + len(piece)] = piece
    check(model_copy, content[: data.draw(st.none() | st.integers(0, len(content)))])


def test_a_tensor_that_runs_past_its_file_is_named(model_copy):
    path = model_copy / "model.safetensors"
    save_safetensors(path, tiny_weights())
    path.write_bytes(path.read_bytes()[:-2])
    with one_line_error(ValueError, NAMES[-1], "runs past"):
        load(model_copy)

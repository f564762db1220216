"""What the build asks of a machine, and of the libraries that it opens."""

import ctypes
import mmap
import os
import struct
import subprocess
from pathlib import Path

import pytest
from running import run_python

from octavo import _core

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("capability", "architecture", "on_cpu"),
    [("7.5", "80", True), ("9.0", "90a", False), ("12.0", "120", False)],
)
def test_the_demo_builds_for_a_gpu_that_can_run_it(tmp_path, capability, architecture, on_cpu):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho {capability}\n")
    tool.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    commands = subprocess.check_output(
        ["make", "--dry-run", "demo"], cwd=ROOT, env=environment, text=True
    )
    assert f'CMAKE_CUDA_ARCHITECTURES="{architecture}"' in commands
    assert ("use the CPU" in commands) == ("--device cpu" in commands) == on_cpu


@pytest.mark.parametrize(("switch", "status", "word"), [("", 0, "skipped"), ("1", 1, "error")])
def test_a_missing_gpu_is_a_failure_on_request(switch, status, word):
    this = f"{__file__}::test_a_gpu_is_present"
    options = ("-q", "-p", "no:cacheprovider")
    environment = {
        "OCTAVO_REQUIRE_GPU": switch,
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    result, out, _ = run_python("-m", "pytest", *options, this, **environment)
    assert result == status and f"1 {word}" in out


@pytest.mark.gpu
def test_a_gpu_is_present():
    assert _core.cuda_device_count() > 0


def at_the_end_of_memory(data):
    """The address of a copy of `data`, with a page after it that cannot be touched."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    pages[mmap.PAGESIZE - len(data) : mmap.PAGESIZE] = data
    end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    return pages, ctypes.c_void_p(end - len(data))


def test_llguidances_structs_are_laid_out_as_the_engine_assumes():
    """The offsets and sizes here are those that src/engine/llguidance.cpp asserts."""
    library = ctypes.CDLL(pytest.importorskip("llguidance")._lib.__file__)
    library.llg_new_tokenizer.restype = library.llg_new_matcher.restype = ctypes.c_void_p
    lengths, pieces = (ctypes.c_uint32 * 3)(1, 2, 4), ctypes.create_string_buffer(b"abc\xffend")
    fields = (3, 2, ctypes.addressof(lengths), ctypes.addressof(pieces), 0, False, 0, True)
    _kept, options = at_the_end_of_memory(struct.pack("IIPPP?P?", *fields).ljust(312, b"\0"))
    error = ctypes.create_string_buffer(512)
    tokenizer = ctypes.c_void_p(library.llg_new_tokenizer(options, error, ctypes.c_size_t(512)))
    assert tokenizer, error.value

    defaults = ctypes.create_string_buffer(b"\xaa" * 1024)
    library.llg_constraint_init_set_defaults(defaults, tokenizer)
    assert struct.unpack_from("PII", defaults) == (tokenizer.value, 0, 1)
    assert set(defaults.raw[272:1024]) == {0xAA}

    matcher = ctypes.c_void_p(library.llg_new_matcher(defaults, b"lark", b'start: "a" "bc"'))
    mask = ctypes.c_uint32()
    for token in range(3):
        assert (
            library.llg_matcher_compute_mask_into(matcher, ctypes.byref(mask), ctypes.c_size_t(4))
            == 0
        )
        assert mask.value == 1 << token
        assert token == 2 or library.llg_matcher_consume_token(matcher, token) == 0
    library.llg_free_matcher(matcher)
    library.llg_free_tokenizer(tokenizer)

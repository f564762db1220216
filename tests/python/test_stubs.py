"""The native module's committed types."""

from pathlib import Path

import pytest
from running import run_python

import octavo


def test_the_stubs_are_those_of_the_bindings(tmp_path):
    pytest.importorskip("nanobind")
    flags = ["--recursive", "--module", "octavo._core", "-O", tmp_path]
    status, _, err = run_python("-m", "nanobind.stubgen", *flags)
    assert status == 0, err
    generated, committed = (
        {path.name: path.read_text() for path in (folder / "_core").glob("*.pyi")}
        for folder in (tmp_path, Path(octavo.__file__).parent)
    )
    assert "engine.pyi" in generated
    assert committed == generated, "run `make stubs`"

import os
import shutil
from pathlib import Path

import checkpoints
import pytest

from octavo import _core

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: needs the whole real model and its tokenizer")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "hub_model" in item.fixturenames:
            item.add_marker(pytest.mark.hub)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _core.cuda_device_count() == 0:
        why = "there is none" if _core.built_with_cuda() else "this build has no CUDA"
        give_up = pytest.fail if os.environ.get("OCTAVO_REQUIRE_GPU") == "1" else pytest.skip
        give_up(f"{item.name} needs a GPU: {why}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def hub_model():
    """The real model's folder. A test that uses it is marked `hub`."""
    return _download_real_model()


@pytest.fixture(scope="session")
def real_weights():
    """The real model, or the folder in OCTAVO_TEST_MODEL: perhaps cut down, with no tokenizer."""
    return Path(os.environ.get("OCTAVO_TEST_MODEL") or _download_real_model())


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A small random Llama with a tokenizer. Tests that change it take `model_copy`."""
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.save_tiny_model(folder)
    return folder


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """The random 16-bit model that FP8 checkpoints are made from."""
    from fp8_checkpoints import SHAPE
    from test_accuracy import Case, save_random_model

    folder = tmp_path_factory.mktemp("wide")
    save_random_model(Case("llama", SHAPE, {}), folder)
    return folder


def _download_real_model():
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=files))

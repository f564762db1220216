import os
import shutil
from pathlib import Path

import checkpoints
import pytest
from running import load

from octavo import _core

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPUS = ["hopper", "ada", "ampere"]


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: needs the whole real model and its tokenizer")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"hub_model", "hub_experts"} & set(item.fixturenames):
            item.add_marker(pytest.mark.hub)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _core.cuda_device_count() == 0:
        why = "there is none" if _core.built_with_cuda() else "this build has no CUDA"
        give_up = pytest.fail if os.environ.get("OCTAVO_REQUIRE_GPU") == "1" else pytest.skip
        give_up(f"{item.name} needs a GPU: {why}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", *(pytest.param(gpu, marks=pytest.mark.gpu) for gpu in GPUS)])
def machine(request, monkeypatch, tiny_model):
    """A GPU also takes the paths of older ones."""
    if request.param != "cpu":
        monkeypatch.setenv("OCTAVO_CUDA_FP8", request.param)
        try:
            load(tiny_model, device="cuda", skip_tokenizer_init=True, enforce_eager=True)
        except RuntimeError as error:
            if "only goes up to" not in str(error):
                raise
            pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="session")
def hub_model():
    """The real model's folder. A test that uses it is marked `hub`."""
    return _download_real_model()


@pytest.fixture(scope="session")
def hub_experts():
    """Likewise, a trained mixture of experts."""
    return _download_real_model(REAL_EXPERTS)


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


@pytest.fixture(scope="module")
def scripted(tiny_model, tmp_path_factory):
    """A server whose model says what a test tells it to. Chat has parsers, as the others do."""
    from scripted import serve_scripted

    flags = ("--tool-call-parser", "auto", "--reasoning-parser", "auto")
    with serve_scripted(tiny_model, tmp_path_factory.mktemp("scripted"), *flags) as running:
        yield running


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


def _download_real_model(name=REAL_MODEL):
    from huggingface_hub import hf_hub_download

    for file in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(name, f"{file}.json")
    return Path(hf_hub_download(name, "model.safetensors")).parent

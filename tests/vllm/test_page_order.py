"""Which order a page's bytes have: Octavo's, or vLLM's if anything else may look inside."""

import copy
from types import SimpleNamespace

import pytest
import torch
from vllm import ModelRegistry
from vllm.config import KVTransferConfig
from vllm.model_executor.models.llama import LlamaForCausalLM

from octavo.compat.vllm._pages import keys_and_values


class PluggedInLlama(LlamaForCausalLM):
    pass


ModelRegistry.register_model("PluggedInLlama", PluggedInLlama)


@pytest.fixture
def config(gemma):
    return gemma.llm_engine.vllm_config


@pytest.fixture
def layers(config):
    return list(config.compilation_config.static_forward_context.values())


def store_ones(layer, cache):
    """Stores a key of ones and a value of zeros in page 1's second slot."""
    key = torch.ones(1, 2, 32, dtype=torch.bfloat16)
    layer.impl.do_kv_cache_update(layer, key, 0 * key, cache, torch.tensor([17]))


def keeps_vllms_order(layer, cache=None):
    cache = torch.zeros(3, 2, 16, 64, dtype=torch.uint8) if cache is None else cache
    store_ones(layer, cache)
    return bool(cache[1, :, 1, :32].all()) and cache.count_nonzero() == 64


@pytest.mark.parametrize("heads_first", [True, False])
def test_a_page_holds_its_keys_and_then_its_values(layers, heads_first):
    padded = torch.zeros(3, 2048 + 64, dtype=torch.uint8)
    pages = padded[:, :2048]
    cache = pages.view(3, 2, 16, 64) if heads_first else pages.view(3, 16, 2, 64).transpose(1, 2)
    store_ones(layers[0], cache)
    assert (padded != 0).nonzero().tolist() == [[1, i] for i in [*range(32, 64), *range(544, 576)]]


def test_a_page_that_is_in_pieces_keeps_vllms_order(layers):
    assert keeps_vllms_order(
        layers[0], torch.zeros(2, 3, 16, 64, dtype=torch.uint8).transpose(0, 1)
    )


@pytest.mark.parametrize(
    ("head_size", "gibibytes", "is_reordered"), [(80, 63, True), (80, 64, False), (128, 64, True)]
)
def test_so_does_a_cache_too_large_to_address_otherwise(head_size, gibibytes, is_reordered):
    pages = torch.empty(gibibytes << 10, 1 << 20, dtype=torch.uint8, device="meta")
    cache = pages[:, : 8 * 16 * 2 * head_size].unflatten(1, (8, 16, -1))
    keys, _ = keys_and_values(cache, may_reorder=True)
    assert keys.stride(2) == (head_size if is_reordered else 2 * head_size)


def test_a_connector_gets_vllms_order(config, layers, monkeypatch):
    connector = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both")
    monkeypatch.setattr(config, "kv_transfer_config", connector)
    assert keeps_vllms_order(layers[0])


def test_so_does_another_back_end(layers, monkeypatch):
    monkeypatch.setattr(layers[1], "impl", object())
    assert keeps_vllms_order(layers[0])


@pytest.mark.parametrize("role", ["model", "drafter", "a drafter's target"])
@pytest.mark.parametrize(
    ("architecture", "may_write_itself"),
    [("LlamaForCausalLM", False), ("DSparkMiniMaxDraftModel", True), ("PluggedInLlama", True)],
)
def test_so_do_models_that_may_write_the_cache_themselves(
    config, layers, monkeypatch, role, architecture, may_write_itself
):
    own, other = config.model_config, copy.deepcopy(config.model_config)
    other.hf_config.architectures = [architecture]
    if role == "model":
        monkeypatch.setattr(config, "model_config", other)
    else:
        target, draft = (own, other) if role == "drafter" else (other, own)
        drafts = SimpleNamespace(target_model_config=target, draft_model_config=draft)
        monkeypatch.setattr(config, "speculative_config", drafts)
    assert keeps_vllms_order(layers[0]) == may_write_itself


def test_vllms_order_can_be_asked_for(config, layers, monkeypatch):
    monkeypatch.setitem(config.additional_config, "octavo_page_order", "vllm")
    assert keeps_vllms_order(layers[0])
    monkeypatch.setitem(config.additional_config, "octavo_page_order", False)
    with pytest.raises(ValueError, match=r"octavo_page_order is False, but must be .*'vllm'"):
        keeps_vllms_order(layers[0])

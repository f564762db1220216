"""`kv_offloading_size`: prefixes that the device has lost come back from host memory."""

import logging
import random

import pytest
from checkpoints import CONFIG, THREE_GROUPS, hybrid_weights, save_safetensors, write_json
from running import ids, load, one_line_error, wait_until_idle

from octavo import SamplingParams

HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
HYBRID = CONFIG | THREE_GROUPS | HEADS | {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=2)
SMALL = {"num_gpu_blocks_override": 12, "max_num_seqs": 1, "kv_offloading_size": 0.01}


def ask(llm, seed, **more):
    prompt = ids(random.Random(seed).choices(range(300), k=170)) | more
    (output,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    return output


def evict(llm):
    for seed in (7, 8, 9):
        ask(llm, seed)


def counters(llm):
    values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    names = ("prefix_cache_hits", "external_prefix_cache_queries", "external_prefix_cache_hits")
    return [values[f"vllm:{name}"] for name in names]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_prefix_from_the_host_gives_the_bits_of_one_on_the_device(
    model_copy, device, is_hybrid, ranks, monkeypatch
):
    monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    if is_hybrid:
        write_json(model_copy / "config.json", HYBRID)
        save_safetensors(model_copy / "model.safetensors", hybrid_weights(HYBRID))
    llm = load(model_copy, device=device, tensor_parallel_size=ranks, **SMALL)
    computed, from_device = ask(llm, 0), ask(llm, 0)
    evict(llm)
    from_host = ask(llm, 0)
    assert [each.num_cached_tokens for each in (computed, from_device, from_host)] == [0, 160, 160]
    assert from_host.outputs == from_device.outputs
    assert device == "cuda" or from_host.outputs == computed.outputs
    assert counters(llm) == [160, 6 * 170 - 160, 160]
    wait_until_idle(llm)


def test_salts_a_reset_and_a_sleep_reach_the_host_too(tiny_model):
    llm = load(tiny_model, **SMALL)

    def found_after_eviction(**more):
        evict(llm)
        return ask(llm, 0, **more).num_cached_tokens

    assert [found_after_eviction(), found_after_eviction()] == [0, 160]
    assert found_after_eviction(cache_salt="a") == 0
    assert llm.reset_prefix_cache(reset_connector=True)
    assert [found_after_eviction(), found_after_eviction()] == [0, 160]
    before = counters(llm)
    llm.sleep()
    llm.wake_up()
    assert counters(llm) == before
    assert [found_after_eviction(), found_after_eviction()] == [0, 160]


def test_start_up_gives_its_size_and_says_if_that_is_too_small(tiny_model, caplog):
    caplog.set_level(logging.INFO, "octavo")
    load(tiny_model, **SMALL)
    assert "host tier: 10.2 MiB" in caplog.text and "no larger" not in caplog.text
    load(tiny_model, kv_offloading_size=0.01, num_gpu_blocks_override=4000)
    assert "no larger" in caplog.text


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"kv_offloading_size": 2**20}, MemoryError, "can pin at most"),
        ({"kv_offloading_size": 2**20, "tensor_parallel_size": 2}, MemoryError, "can pin at most"),
        ({"kv_offloading_size": 1e-9}, ValueError, "one frame"),
        ({"kv_offloading_size": -1}, ValueError, "0 or more"),
        ({"kv_offloading_size": float("nan")}, ValueError, "0 or more"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, ValueError, "prefix cache"),
    ],
)
def test_a_size_that_cannot_work_is_refused_at_start_up(tiny_model, options, kind, words):
    with one_line_error(kind, "kv_offloading_size", words):
        load(tiny_model, **options)

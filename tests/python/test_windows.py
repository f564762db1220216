"""Models whose window layers give their pages back."""

import logging

import pytest
from checkpoints import edit_json
from running import ids, load, wait_until_idle

from octavo import SamplingParams

MIXED = ["sliding_attention", "full_attention"]
ONLY_WINDOWS = ["sliding_attention", "sliding_attention"]


def give_windows(folder, layer_types, length=4096):
    edit_json(
        folder / "config.json",
        architectures=["MistralForCausalLM"],
        layer_types=layer_types,
        sliding_window=33,
        max_position_embeddings=length,
    )


def answers(llm, prompt):
    params = SamplingParams(n=3, seed=1, max_tokens=40, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(ids(prompt), params, use_tqdm=False)
    wait_until_idle(llm)
    return [(list(each.token_ids), each.cumulative_logprob) for each in output.outputs]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("layer_types", "pages"), [(MIXED, 44), (ONLY_WINDOWS, 10)])
def test_a_small_cache_gives_a_long_prompt_the_same_answers(model_copy, layer_types, pages, ranks):
    give_windows(model_copy, layer_types)
    prompt = [2 + position * position % 300 for position in range(900)]
    assert len(prompt) > 16 * pages
    whole = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    roomy = load(model_copy, tensor_parallel_size=ranks, num_gpu_blocks_override=512, **whole)
    small = load(model_copy, tensor_parallel_size=ranks, num_gpu_blocks_override=pages)
    for length in (900, 900, 300):
        assert answers(small, prompt[:length]) == answers(roomy, prompt[:length])
    assert small._model.engine.stats().prefix_hits > 0


def test_start_up_counts_requests_and_not_tokens(model_copy, caplog):
    caplog.set_level(logging.INFO, logger="octavo")
    give_windows(model_copy, MIXED, length=512)
    load(model_copy, max_num_batched_tokens=16)
    # 256 frames. A request takes 32 for its full layer, and 4 for its window, or 5 in its prompt.
    assert "512.0 KiB for 7 requests of 512 tokens (window layers keep 33)" in caplog.text


def test_a_window_that_no_request_outgrows_is_counted_in_tokens(model_copy):
    give_windows(model_copy, MIXED)
    assert load(model_copy, max_model_len=32)._model.describe_cache().endswith("for 2,048 tokens")


def test_an_automatic_length_counts_on_the_pages_that_windows_give_back(model_copy):
    def length(layer_types):
        give_windows(model_copy, layer_types)
        return load(
            model_copy, max_model_len="auto", max_num_batched_tokens=16
        )._model.max_model_len

    assert length(["full_attention"] * 2) == 128 * 16
    assert length(MIXED) == (256 - 5) * 16
    assert length(ONLY_WINDOWS) == 4096

"""`target_itl_ms` in the real engine. How well it holds is tested against a simulated device."""

import pytest
from running import ids, load

from octavo import SamplingParams

PROMPTS = [ids([5, 6]), ids(3 + i % 50 for i in range(240))]


def answers(model, **options):
    llm = load(model, max_num_batched_tokens=64, **options)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=12, logprobs=0)
    return [each.outputs[0] for each in llm.generate(PROMPTS, params, use_tqdm=False)]


@pytest.mark.parametrize(("target", "warnings"), [(1e-6, 1), (1e9, 0)])
def test_a_target_changes_no_answer_and_one_out_of_reach_is_reported(
    tiny_model, caplog, target, warnings
):
    assert answers(tiny_model, target_itl_ms=target) == answers(tiny_model)
    assert caplog.text.count("is out of reach") == warnings


@pytest.mark.parametrize(
    "options",
    [
        {"target_itl_ms": 0},
        {"target_itl_ms": float("nan")},
        {"target_itl_ms": "25"},
        {"target_itl_ms": 25, "enable_chunked_prefill": False},
    ],
)
def test_a_target_that_cannot_work_is_refused(tiny_model, options):
    with pytest.raises((ValueError, TypeError), match="target_itl_ms"):
        load(tiny_model, **options)

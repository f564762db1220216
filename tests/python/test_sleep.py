"""`sleep` and `wake_up`."""

import psutil
import pytest
from checkpoints import CONFIG, write_json
from running import complete, load, one_line_error

from octavo import SamplingParams


def answers(llm):
    """They have no seed, so each depends on how many came before."""
    outputs = llm.generate(["the cat", "a"], SamplingParams(logprobs=1), use_tqdm=False)
    return [(output.request_id, output.outputs) for output in outputs]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_sleep_changes_no_answer(tiny_model, device, level):
    options = {"device": device, "kv_cache_dtype": "fp8", "quantization": "fp8"}
    sleeper, waker = load(tiny_model, **options), load(tiny_model, **options)
    for _ in range(3):
        assert answers(sleeper) == answers(waker)
        sleeper.sleep(level)
        sleeper.sleep(level)
        with one_line_error(RuntimeError, "asleep", "wake_up"):
            answers(sleeper)
        assert sleeper.get_tokenizer().encode("a")
        assert sleeper.wake_up() and sleeper.wake_up()


def test_it_wakes_once_every_part_is_named(tiny_model):
    llm = load(tiny_model)
    llm.sleep()
    assert not llm.wake_up(["weights"])
    with one_line_error(ValueError, "tag", "kv_cache"):
        llm.wake_up(["cache"])
    assert llm.wake_up(["kv_cache"]) and complete(llm, "a").token_ids


def test_the_memory_goes_back(tmp_path, device):
    def used():
        if device == "cpu":
            return psutil.Process().memory_info().rss
        import torch

        free, total = torch.cuda.mem_get_info()
        return total - free

    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4}
    write_json(tmp_path / "config.json", CONFIG | sizes)
    llm = load(tmp_path, device=device, load_format="dummy", skip_tokenizer_init=True)
    for _ in range(2):
        complete(llm, [1, 2, 3], max_tokens=2)
        awake = used()
        llm.sleep()
        assert awake - used() > 0.9 * llm._model.engine.info().weight_bytes
        llm.wake_up()


def test_it_stays_awake_if_it_could_not_wake_up(model_copy):
    llm = load(model_copy)
    (model_copy / "model.safetensors").unlink()
    with one_line_error(RuntimeError, "cannot sleep", "model.safetensors has changed or gone"):
        llm.sleep()
    assert complete(llm, "a").token_ids


def test_it_never_wakes_as_another_model(model_copy):
    llm = load(model_copy)
    llm.sleep()
    weights = model_copy / "model.safetensors"
    weights.rename(model_copy / "aside")
    weights.write_bytes((model_copy / "aside").read_bytes())
    with one_line_error(RuntimeError, "model.safetensors has changed"):
        llm.wake_up()
    with one_line_error(RuntimeError, "asleep"):
        complete(llm, "a")

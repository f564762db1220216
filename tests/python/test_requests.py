"""Bad requests, failures, interruptions and shutdown."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import VOCAB_SIZE, byte_level_tokenizer, save_safetensors, tiny_weights
from running import complete, ids, load, one_line_error, run_python, wait_until_idle

from octavo import SamplingParams, _llm
from octavo._requests.batch import make_batch, run_batch
from octavo._requests.prompts import encode_prompts

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model)


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        (ids([]), {}, ["prompt 1", "empty"]),
        (ids([5] * 256), {}, ["prompt 1", "256 tokens", "max_model_len", "shorten"]),
        ("x" * 5000, {}, ["5001 tokens", "max_model_len is 256"]),
        (ids([5, VOCAB_SIZE]), {}, ["token id 384", "0 to 383"]),
        (ids([-1]), {}, ["token id -1"]),
        (ids([2**80]), {}, ["token id"]),
        (ids([1.5]), {}, ["prompt_token_ids"]),
        (None, {}, ["a prompt must be"]),
        ({"prompt": "a", "multi_modal_data": {}}, {}, ["multi_modal_data"]),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, ["prompt 1", "logit_bias", "384"]),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, ["stop_token_ids"]),
        ("a", {"allowed_token_ids": [-1]}, ["allowed_token_ids"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_harms_nothing(llm, prompt, params, words):
    expected = complete(llm, "the cat", **GREEDY)
    with one_line_error(ValueError, *words):
        llm.generate(["fine", prompt], [SamplingParams(), SamplingParams(**params)], use_tqdm=False)
    wait_until_idle(llm)
    assert complete(llm, "the cat", **GREEDY) == expected


@pytest.mark.parametrize("prompts", [None, 5, b"bytes"])
def test_something_else_in_the_place_of_prompts(llm, prompts):
    with one_line_error(ValueError, "a prompt must be", repr(prompts)):
        llm.generate(prompts)


def test_params_must_match_the_prompts(llm):
    with one_line_error(ValueError, "2 prompts and 1 sampling_params"):
        llm.generate(["a", "b"], [SamplingParams()])
    with one_line_error(ValueError, "SamplingParams"):
        llm.generate("a", {"temperature": 0})


def test_requests_that_can_never_fit_do_not_wait(tiny_model, device):
    llm = load(tiny_model, device=device, num_gpu_blocks_override=4)
    with one_line_error(ValueError, "100"):
        complete(llm, ids([5] * 100))
    completion = complete(llm, ids([5] * 60), max_tokens=100, **GREEDY)
    assert completion.finish_reason == "length"
    assert len(completion.token_ids) in (4, 5)


def test_one_failure_ends_one_completion(model_copy, device, caplog):
    weights = tiny_weights()
    weights["model.embed_tokens.weight"][300] = np.nan
    save_safetensors(model_copy / "model.safetensors", weights)
    params = SamplingParams(allowed_token_ids=range(200), **GREEDY)
    outputs = load(model_copy, device=device).generate([ids([5]), ids([300]), ids([6])], params)
    before, failed, after = (output.outputs[0] for output in outputs)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert failed.stop_reason in caplog.text
    assert len(before.token_ids) == len(after.token_ids) == 16


@pytest.mark.parametrize("stop", [None, ["好世", "🙂"]])
def test_streamed_deltas_join_to_the_unstreamed_text(llm, stop):
    """Random draws among the pieces of CJK and emoji, so characters are often cut or broken."""
    pieces = byte_level_tokenizer().encode("你好世界🙂 好世").ids
    params = SamplingParams(
        n=40, seed=0, temperature=50, max_tokens=60, allowed_token_ids=pieces, stop=stop
    )
    prompts = encode_prompts(llm._model, ["你"])
    (request,) = make_batch(llm._maker, prompts, [params], streamed=True)
    streamed = dict.fromkeys(request.completions.values(), "")

    def collect(_):
        for completion in streamed:
            streamed[completion] += completion.take_delta()

    run_batch(llm._model.engine, [request], collect)
    (unstreamed,) = llm.generate("你", params, use_tqdm=False)
    assert list(streamed.values()) == [completion.text for completion in unstreamed.outputs]
    assert any(completion.stop_reason for completion in unstreamed.outputs) == bool(stop)


def test_ctrl_c_returns_every_page(tiny_model, device, monkeypatch):
    """Some requests are decoding, some are in their prompts and some are still queued."""
    llm = load(tiny_model, device=device, max_num_seqs=4, max_num_batched_tokens=16)
    expected = complete(llm, "the cat", **GREEDY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_llm.tqdm, "update", lambda *_: os.kill(os.getpid(), signal.SIGINT))
        prompts = [ids([token] * 50) for token in range(300)]
        llm.generate(prompts, SamplingParams(n=3, max_tokens=200, ignore_eos=True))
    assert complete(llm, "the cat", **GREEDY).token_ids == expected.token_ids
    wait_until_idle(llm)
    assert llm._model.engine.stats().computed_tokens < 300 * 3 * 200 / 2


def test_threads_may_share_an_llm(llm):
    def answer(token):
        return complete(llm, ids([token]), **GREEDY)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


def test_del_closes_the_engine_without_the_collector(tiny_model, device):
    llm = load(tiny_model, device=device)
    engine = llm._model.engine
    complete(llm, "a")
    gc.disable()
    try:
        del llm
        with pytest.raises(RuntimeError, match="closed"):
            engine.poll(0)
    finally:
        gc.enable()


def test_exit_is_clean_while_a_thread_generates(tiny_model):
    script = """
import sys, threading, time, octavo
llm = octavo.LLM(sys.argv[1], device="cpu", num_gpu_blocks_override=64)
def work():
    try:
        llm.generate("a", octavo.SamplingParams(n=5000, max_tokens=200), use_tqdm=False)
    except RuntimeError:
        pass
threading.Thread(target=work, daemon=True).start()
while llm._model.engine.stats().steps < 10:
    time.sleep(0.01)
"""
    status, _, err = run_python("-c", script, tiny_model)
    assert status == 0, err
    assert "Traceback" not in err


def test_a_forked_child_gets_an_error_and_can_exit(tiny_model):
    script = """
import os, sys, octavo
llm = octavo.LLM(sys.argv[1], device="cpu", num_gpu_blocks_override=64)
if os.fork() == 0:
    llm.generate("a")
else:
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
    llm.generate("a")
"""
    status, _, err = run_python("-c", script, tiny_model)
    assert status == 0, err
    assert "does not survive a fork" in err
    assert "leaked" not in err


def test_a_hung_step_is_an_error_and_the_process_can_exit(tiny_model):
    script = """
import sys, octavo
llm = octavo.LLM(
    sys.argv[1], device="cpu", step_timeout=0.3, num_gpu_blocks_override=25000,
    max_num_batched_tokens=200_000, hf_overrides={"max_position_embeddings": 400_000},
)
llm.generate({"prompt_token_ids": [7] * 199_000}, use_tqdm=False)  # Some 10 TFLOP in one step.
"""
    status, _, err = run_python("-c", script, tiny_model, OMP_NUM_THREADS="1")
    assert status == 1 and "more than 0.3 s (step_timeout)" in err


def test_exit_while_a_daemon_thread_generates(tiny_model):
    script = """
import contextlib, sys, threading, time, octavo
llm = octavo.LLM(sys.argv[1], device="cpu", num_gpu_blocks_override=16)

def work():
    while True:
        with contextlib.suppress(RuntimeError):  # The engine is closed at exit.
            llm.generate("the", use_tqdm=False)

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
time.slow_to_go = SlowToGo()
"""
    status, _, err = run_python("-c", script, tiny_model)
    assert status == 0, err

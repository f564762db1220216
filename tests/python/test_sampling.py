"""Every field of SamplingParams, and the outputs."""

import collections
import math

import numpy as np
import pytest
from checkpoints import BOS, EOS, VOCAB_SIZE, byte_level_tokenizer, edit_json, write_json
from running import complete, ids, load, one_line_error, wait_until_idle

from octavo import SamplingParams

PROMPT = "the cat sat"
GREEDY = {"temperature": 0, "ignore_eos": True}
TOKENIZER = byte_level_tokenizer()
LETTERS = [TOKENIZER.token_to_id(letter) for letter in "abcd"]


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    return load(tiny_model, device=device, num_gpu_blocks_override=512)


@pytest.fixture(scope="module")
def likeliest(llm):
    """The probabilities of the 20 likeliest tokens after PROMPT, in order."""
    (first,) = complete(llm, PROMPT, temperature=0, max_tokens=1, logprobs=20).logprobs
    return {token: math.exp(entry.logprob) for token, entry in first.items()}


def draws(llm, n, **params):
    params = SamplingParams(n=n, seed=1, max_tokens=1, **params)
    (output,) = llm.generate(PROMPT, params, use_tqdm=False)
    return collections.Counter(completion.token_ids[0] for completion in output.outputs)


def test_outputs(llm):
    first, second = llm.generate([PROMPT, ids(np.arange(3))], SamplingParams(**GREEDY))
    assert (first.prompt, first.prompt_token_ids) == (PROMPT, TOKENIZER.encode(PROMPT).ids)
    assert (second.prompt, second.prompt_token_ids) == (None, [0, 1, 2])
    assert first.finished and first.request_id != second.request_id
    (completion,) = first.outputs
    assert len(completion.token_ids) == 16
    assert completion.text == TOKENIZER.decode(completion.token_ids)
    assert (completion.index, completion.finish_reason, completion.stop_reason) == (
        0,
        "length",
        None,
    )
    assert first.prompt_logprobs is completion.logprobs is completion.cumulative_logprob is None


def test_each_prompt_has_its_own_params(llm):
    lengths = [9, 1, 5]
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    outputs = llm.generate(["a", {"prompt": "b"}, "c"], params, use_tqdm=False)
    assert [output.prompt for output in outputs] == ["a", "b", "c"]
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths
    assert llm.generate([], use_tqdm=False) == []


@pytest.mark.parametrize("max_tokens", [None, 10**12])
def test_the_models_length_ends_a_completion(llm, max_tokens):
    completion = complete(llm, ids([7] * 250), max_tokens=max_tokens, ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (6, "length")


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_temperature(llm, likeliest, temperature):
    weights = {token: likeliest[token] ** (1 / temperature) for token in list(likeliest)[::5]}
    counts = draws(llm, 1000, temperature=temperature, allowed_token_ids=list(weights))
    assert counts.keys() <= weights.keys()
    for token, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(counts[token] - 1000 * share) < 4 * math.sqrt(1000 * share * (1 - share)) + 1


def test_filters(llm, likeliest):
    tokens, shares = list(likeliest), list(likeliest.values())
    assert draws(llm, 200, top_k=3).keys() == set(tokens[:3])
    assert draws(llm, 200, top_p=sum(shares[:3]) + shares[3] / 2).keys() == set(tokens[:4])
    assert draws(llm, 200, min_p=(shares[2] + shares[3]) / 2 / shares[0]).keys() == set(tokens[:3])
    assert draws(llm, 200, temperature=0).keys() == {tokens[0]}
    for off in (0, -1, 10**12):
        assert len(draws(llm, 200, top_k=off)) > 20


def test_n_and_seed(llm):
    def sample(seed):
        params = SamplingParams(n=3, seed=seed, ignore_eos=True)
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
        assert [completion.index for completion in output.outputs] == [0, 1, 2]
        return [tuple(completion.token_ids) for completion in output.outputs]

    assert sample(5) == sample(5)
    assert sample(-1) != sample(-1)
    assert len({*sample(5), *sample(-(2**70) - 9), *sample(None), *sample(None)}) == 12


def test_the_llms_seed_decides_unseeded_requests(tiny_model):
    def sample(seed):
        outputs = load(tiny_model, seed=seed).generate([PROMPT] * 2, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    assert sample(1) == sample(1) != sample(2)
    assert sample(1)[0] != sample(1)[1]


def test_the_end_token_and_min_tokens(llm):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 8}
    ended = complete(llm, PROMPT, **eager)
    assert (ended.token_ids, ended.text) == ([EOS], "")
    assert (ended.finish_reason, ended.stop_reason) == ("stop", None)
    assert complete(llm, PROMPT, min_tokens=5, **eager).token_ids.index(EOS) == 5
    assert complete(llm, PROMPT, ignore_eos=True, **eager).token_ids == [EOS] * 8


def test_end_ids_come_from_three_files(model_copy):
    edit_json(model_copy / "config.json", eos_token_id=[10, VOCAB_SIZE + 5])
    write_json(model_copy / "generation_config.json", {"eos_token_id": [11, 12]})
    llm = load(model_copy)
    lengths = [len(complete(llm, "a", allowed_token_ids=[t]).token_ids) for t in (EOS, 10, 12, 13)]
    assert lengths == [1, 1, 1, 16]


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("stop", [None, "never"], ids=["decoded at the end", "decoded in steps"])
def test_stop_token_ids(llm, include, stop):
    params = {"allowed_token_ids": LETTERS, "seed": 3, "temperature": 5, "max_tokens": 40}
    whole = complete(llm, PROMPT, **params)
    last = max(map(whole.token_ids.index, set(whole.token_ids)))
    token = whole.token_ids[last]
    params |= {"stop_token_ids": [token], "include_stop_str_in_output": include, "stop": stop}
    stopped = complete(llm, PROMPT, **params)
    assert stopped.token_ids == whole.token_ids[: last + 1]
    assert stopped.text == whole.text[: last + include]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", token)


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("min_tokens", [0, 30])
def test_stop_strings(llm, include, min_tokens):
    params = {"allowed_token_ids": LETTERS, "seed": 3, "temperature": 50, "max_tokens": 200}
    whole = complete(llm, PROMPT, **params)
    end = whole.text.index("ab", max(min_tokens - 1, 0)) + 2
    params |= {"include_stop_str_in_output": include, "min_tokens": min_tokens, "logprobs": 0}
    stopped = complete(llm, PROMPT, stop=["never", "ab"], **params)
    assert stopped.text == whole.text[: end if include else end - 2]
    assert stopped.token_ids == whole.token_ids[:end]
    assert len(stopped.logprobs) == end
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", "ab")
    wait_until_idle(llm)


def test_skip_special_tokens(llm):
    params = {"allowed_token_ids": [BOS], "max_tokens": 2}
    assert complete(llm, PROMPT, **params).text == ""
    assert complete(llm, PROMPT, skip_special_tokens=False, **params).text == "<s><s>"


def test_ids_past_the_tokenizers_vocabulary_have_no_text(llm):
    completion = complete(llm, PROMPT, allowed_token_ids=[VOCAB_SIZE - 1], logprobs=0)
    assert (completion.token_ids, completion.text) == ([VOCAB_SIZE - 1] * 16, "")
    assert completion.logprobs[0][VOCAB_SIZE - 1].decoded_token == ""


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (-1, 0), (0, 0.7), (1.5, -0.3)])
def test_presence_and_frequency_count_output_tokens(llm, presence, frequency):
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    completion = complete(llm, PROMPT, max_tokens=120, logprobs=20, **GREEDY, **penalties)
    counts, overruled = collections.Counter(), 0
    for token, entries in zip(completion.token_ids, completion.logprobs, strict=True):
        edited = {
            t: entry.logprob - presence * (counts[t] > 0) - frequency * counts[t]
            for t, entry in entries.items()
        }
        assert edited[token] == pytest.approx(max(edited.values()), abs=1e-4)
        overruled += entries[token].rank > 1
        counts[token] += 1
    assert overruled


def test_repetition_counts_the_prompt_too(llm):
    prompt = list(range(100, 250))
    plain = complete(llm, ids(prompt), max_tokens=30, **GREEDY).token_ids
    fresh = complete(llm, ids(prompt), max_tokens=30, repetition_penalty=100, **GREEDY).token_ids
    assert set(plain) & set(prompt)
    assert len({*prompt, *fresh}) == 180


def test_logit_bias(llm, likeliest):
    first, second, *_ = likeliest
    gap = math.log(likeliest[first] / likeliest[second])
    assert draws(llm, 1, temperature=0, logit_bias={second: gap * 0.5}).keys() == {first}
    assert draws(llm, 1, temperature=0, logit_bias={str(second): gap * 1.5}).keys() == {second}
    assert first not in draws(llm, 200, logit_bias={first: -math.inf})


def test_logprobs(llm):
    params = SamplingParams(n=2, seed=0, logprobs=3, prompt_logprobs=2, ignore_eos=True)
    (output,) = llm.generate(PROMPT, params, use_tqdm=False)
    assert output.prompt_logprobs[0] is None
    completion = output.outputs[1]
    for tokens, positions, count in [
        (output.prompt_token_ids[1:], output.prompt_logprobs[1:], 2),
        (completion.token_ids, completion.logprobs, 3),
    ]:
        for token, entries in zip(tokens, positions, strict=True):
            assert next(iter(entries)) == token
            assert entries[token].decoded_token == TOKENIZER.decode([token], False)
            ranked = sorted(entries.values(), key=lambda entry: -entry.logprob)
            assert [entry.rank for entry in ranked[:count]] == list(range(1, count + 1))
            assert len(entries) == count + (entries[token].rank > count)
    own = [next(iter(entries.values())).logprob for entries in completion.logprobs]
    assert completion.cumulative_logprob == pytest.approx(sum(own))


@pytest.mark.parametrize("config", [{"top_k": 1}, {"do_sample": False}, {"temperature": 0}])
def test_defaults_come_from_the_generation_config(model_copy, config):
    write_json(model_copy / "generation_config.json", config | {"max_new_tokens": 5})
    llm = load(model_copy)
    (default,) = llm.generate(PROMPT, use_tqdm=False)[0].outputs
    assert default == complete(llm, PROMPT, temperature=0, max_tokens=5)
    assert default != complete(llm, PROMPT, seed=0, max_tokens=5)


@pytest.mark.parametrize(
    "field",
    [
        {"n": 0},
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": "0"},
        {"top_p": 0},
        pytest.param({"top_p": 10**400}, id="too large for a float"),
        {"top_k": 0.01},
        {"top_k": -2},
        {"min_p": 1.1},
        {"seed": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": 0},
        {"stop": [3]},
        {"stop_token_ids": 3},
        {"ignore_eos": "no"},
        {"presence_penalty": 3},
        {"frequency_penalty": math.nan},
        {"repetition_penalty": 0},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {"the": 1}},
        {"allowed_token_ids": []},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
    ],
    ids=str,
)
def test_bad_values_are_named(field):
    with one_line_error(ValueError, *field):
        SamplingParams(**field)


def test_unknown_fields_are_named():
    with one_line_error(TypeError, "best_of"):
        SamplingParams(best_of=2)


def test_params_changed_later_are_checked_again(llm):
    params = SamplingParams()
    params.top_k = 0.01
    with one_line_error(ValueError, "top_k"):
        llm.generate(PROMPT, params)

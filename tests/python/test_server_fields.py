"""vLLM's request fields, and fields that the server has never heard of."""

import json

import checkpoints
import pytest
from running import complete, load, one_line_error
from schemas import FLAG, record
from scripted import call, serve_scripted, think
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, conversing, serve

import octavo

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("ping", "pong", "pang")]


def chat(scripted, **fields):
    return scripted.server.ask(CHAT, conversing(CHAT, **{"max_tokens": 200, "seed": 0} | fields))


def test_an_unknown_field_is_accepted_and_named_once(scripted):
    scripted.says("Yes.")
    server = scripted.server
    for path in (CHAT, RESPONSES, MESSAGES):
        server.ask(path, conversing(path, moon_phase="a secret"))
    server.ask(COMPLETIONS, {"prompt": "a", "moon_phase": 1})
    server.ask(RESPONSES, conversing(RESPONSES, reasoning={"tide\n": 1, "summary": "auto"}))
    server.logged(r"the field 'reasoning.tide\\n' is unknown")
    log = "".join(server.log)
    assert log.count("moon_phase") == 1 and "secret" not in log and "summary" not in log


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"temprature": 0}, "did you mean temperature?"),
        (CHAT, {"maxTokens": 1}, "did you mean max_tokens?"),
        (CHAT, {"stpo": "a"}, "did you mean stop?"),
        (MESSAGES, {"stop_sequence": ["a"]}, "did you mean stop_sequences?"),
        (RESPONSES, {"text": {"formt": {}}}, "did you mean text.format?"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "beside"),
        (RESPONSES, {"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "item"),
        (RESPONSES, {"max_tokens": 1}, "max_tokens is not supported"),
        (CHAT, {"system": "a"}, "system is not supported"),
        (CHAT, {"priority": 1}, "--scheduling-policy"),
        (CHAT, {"guided_json": {}}, "guided_json is not supported"),
        (CHAT, {f"x{number}": 1 for number in range(65)}, "more than 64 unknown"),
        (CHAT, {"bad_words": [" "]}, "bad_words"),
        (CHAT, {"bad_words": ["7" * 1000] * 5}, "limit is 8192"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    ],
)
def test_a_misspelt_or_unsupported_field_is_refused(scripted, path, fields, words):
    status, message = scripted.server.refusal(path, conversing(path) | fields)
    assert status == 400 and words in message, message


def test_a_route_without_bad_words_takes_an_empty_list_of_them(scripted):
    ask = scripted.server.ask
    assert ask("/tokenize", {"prompt": "a", "bad_words": []}) == ask("/tokenize", {"prompt": "a"})


def test_strict_fields_refuses_the_unknown_but_not_those_without_effect(tiny_model):
    with serve(tiny_model, "--strict-fields") as server:
        status, message = server.refusal(CHAT, conversing(CHAT, moon_phase=1))
        assert status == 400 and "moon_phase" in message and "--strict-fields" in message
        idle = {"verbosity": "low", "prompt_cache_options": {"mode": "implicit"}}
        plain, other = (server.ask(CHAT, conversing(CHAT, seed=0, **each)) for each in ({}, idle))
        assert other["choices"] == plain["choices"]


def test_only_so_many_unknown_fields_are_named(tiny_model):
    with serve(tiny_model) as server:
        for turn in range(5):
            server.ask("/tokenize", {"prompt": "a"} | {f"x{turn}_{i}": 1 for i in range(64)})
        server.logged(r"(?s)no more will be named(.*POST /tokenize){2}")
        assert "".join(server.log).count("is unknown") == 256


def test_reasoning_is_counted_whether_or_not_it_is_included(scripted):
    scripted.says("<think>123</think>45")
    shown, hidden = chat(scripted, n=2), chat(scripted, n=2, include_reasoning=False)
    assert shown["choices"][0]["message"]["reasoning"] == "123"
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": "45"}
    for answer in (shown, hidden):
        assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}
    body = conversing(RESPONSES, include_reasoning=False)
    assert [each["type"] for each in scripted.server.ask(RESPONSES, body)["output"]] == ["message"]


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_thought_closes_at_its_budget_and_a_grammar_follows(scripted, budget):
    scripted.says("<think>123456789")
    answer = chat(scripted, thinking_token_budget=budget, structured_outputs={"choice": ["yes"]})
    message = answer["choices"][0]["message"]
    assert (message.get("reasoning", ""), message["content"]) == ("123456789"[:budget], "yes")
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget


def test_a_thought_within_its_budget_is_left_alone(scripted):
    scripted.says(think("Hm.") + "123456789")
    for budget in (-1, 6, 10**30):
        assert chat(scripted, thinking_token_budget=budget)["choices"] == chat(scripted)["choices"]


@pytest.mark.parametrize("before", [think("Hm."), "A", ""])
def test_a_budget_leaves_alone_an_opener_in_the_answer(scripted, before):
    scripted.says(f"{before}So <think> is a tag, 123456789")
    assert chat(scripted, thinking_token_budget=6)["choices"] == chat(scripted)["choices"]


def test_a_budget_holds_for_a_thought_after_whitespace(scripted):
    scripted.says("\n\n <think>123456789")
    answer = chat(scripted, thinking_token_budget=2, max_tokens=12)
    assert answer["choices"][0]["message"]["reasoning"] == "12"


def test_an_opener_that_the_model_need_not_write_costs_none_of_the_budget(tiny_model, tmp_path):
    with serve_scripted(tiny_model, tmp_path, "--reasoning-parser", "deepseek_r1") as scripted:
        for opener in ("", "<think>"):
            scripted.says(f"{opener}123456789")
            answer = chat(scripted, thinking_token_budget=2, max_tokens=6)
            assert answer["choices"][0]["message"]["reasoning"] == "12"


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(scripted):
    def among(mode):
        allowed = {"mode": mode, "tools": TOOLS[1:]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    scripted.says({})
    free = {"n": 16, "temperature": 9, "reasoning_effort": "none", "parallel_tool_calls": False}
    choices = chat(scripted, **among("required"), **free, max_tokens=400)["choices"]
    calls = [each for choice in choices for each in choice["message"].get("tool_calls", ())]
    assert {each["function"]["name"] for each in calls} == {"pong", "pang"}
    scripted.says(call("ping"))
    assert chat(scripted, **among("auto"))["choices"][0]["message"]["content"] == call("ping")
    assert "ping" in scripted.prompt(CHAT, conversing(CHAT, **among("auto")))


def test_truncation_keeps_the_end_or_the_start_and_the_added_bos(scripted):
    def kept(prompt, tokens, **fields):
        body = {"prompt": prompt, "truncate_prompt_tokens": tokens, **fields}
        return scripted.server.ask(f"{COMPLETIONS}/render", body)[0]["token_ids"]

    bos, *digits = kept("12345", None)
    assert bos == checkpoints.BOS and kept("12345", 6) == [bos, *digits]
    assert kept("12345", 3) == [bos, *digits[-2:]]
    assert kept("12345", 3, truncation_side="right") == [bos, *digits[:2]]
    assert kept([bos, *digits], 3) == digits[-3:]
    assert kept(digits, -1, max_tokens=400_000 - 2) == digits[-2:]
    assert scripted.prompt(CHAT, conversing(CHAT, truncate_prompt_tokens=2)) == "t "


def test_tokens_can_be_named_by_their_ids(scripted):
    scripted.says("12")
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    (choice,) = chat(scripted, logprobs=True, top_logprobs=2, **fields)["choices"]
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    entries = choice["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == names
    assert all(top["token"].startswith("token_id:") for top in entries[0]["top_logprobs"])
    (choice,) = scripted.server.ask(COMPLETIONS, {"prompt": "a", "logprobs": 0, **fields})[
        "choices"
    ]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("12", names)


def test_bad_words_forbid_only_the_token_that_would_complete_them(tiny_model):
    llm = load(tiny_model)
    (digits,) = llm._model.tokenizer.encode(["123"], add_special_tokens=False)
    params = {"allowed_token_ids": digits, "temperature": 50, "seed": 0, "max_tokens": 200}
    words = ["12", "333", " 21"]
    assert all(word.strip() in complete(llm, "a", **params).text for word in words)
    text = complete(llm, "a", bad_words=words, ignore_eos=True, **params).text
    assert len(text) == 200 and not any(word.strip() in text for word in words)
    assert all(near in text for near in ("13", "32", "33", "22"))
    assert "3" not in complete(llm, "a", bad_words=["3"], **params).text
    with one_line_error(ValueError, "bad_words", "list of strings"):
        octavo.SamplingParams(bad_words="word")


def test_bad_words_hold_through_preemption_as_they_do_alone(tiny_model):
    llm = load(tiny_model, num_gpu_blocks_override=12, enable_prefix_caching=False)
    (digits,) = llm._model.tokenizer.encode(["123"], add_special_tokens=False)
    usual = {"allowed_token_ids": digits, "temperature": 50, "max_tokens": 100}
    params = [octavo.SamplingParams(bad_words=["12", "333"], seed=i, **usual) for i in range(6)]
    together = [each.outputs[0].text for each in llm.generate(["a"] * 6, params, use_tqdm=False)]
    assert llm._model.engine.stats().preemptions > 0
    assert together == [llm.generate("a", p, use_tqdm=False)[0].outputs[0].text for p in params]
    assert not any("12" in text or "333" in text for text in together)


def test_bad_words_hold_together_with_a_grammar(scripted):
    scripted.says({})
    fields = {"structured_outputs": {"json": record(on=FLAG)}, "reasoning_effort": "none"}

    def values(**more):
        choices = chat(scripted, n=16, temperature=9, max_tokens=400, **fields, **more)["choices"]
        return {json.loads(choice["message"]["content"])["on"] for choice in choices}

    assert values() == {True, False} and values(bad_words=["f"]) == {True}

"""The routes, through OpenAI's own client, against what `LLM` answers."""

import checkpoints
import pytest
from running import complete, load
from serving import CHAT, COMPLETIONS, HELLO, serve

import octavo

openai = pytest.importorskip("openai")

# The client marks its whole /v1/completions method so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "the cat sat on the mat"


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--log-interval", 0.2) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct) as opened:
        yield opened


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model)


def test_models_version_and_health(server, client, tiny_model):
    (card,) = client.models.list()
    assert (card.id, card.root, card.max_model_len) == ("tiny", str(tiny_model), 256)
    assert client.models.retrieve("tiny") == card
    assert server.ask("/version") == {"version": octavo.__version__}
    assert server.fetch("/health") == (200, b"")
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt=PROMPT)


def test_prompts_times_n_are_answered_in_order_streamed_or_not(client, llm):
    prompts, params = [PROMPT, "the dog"], {"n": 3, "seed": 5, "max_tokens": 20, "top_p": 0.9}
    outputs = llm.generate(prompts, octavo.SamplingParams(**params), use_tqdm=False)
    expected = [each for output in outputs for each in output.outputs]
    whole = client.completions.create(model="tiny", prompt=prompts, **params)
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    assert whole.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in expected)

    *chunks, last = client.completions.create(
        model="tiny",
        prompt=[output.prompt_token_ids for output in outputs],
        stream=True,
        stream_options={"include_usage": True},
        **params,
    )
    texts = [""] * 6
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
    assert texts == [each.text for each in expected]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_chat_streamed_or_not(client, llm):
    params = octavo.SamplingParams(seed=1, max_tokens=30, logprobs=3)
    (expected,) = llm.chat(HELLO, params, use_tqdm=False)[0].outputs
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    ask = {"model": "tiny", "messages": parts, "seed": 1, "max_completion_tokens": 30}
    ask |= {"logprobs": True, "top_logprobs": 3, "stop": None, "user": "me", "tools": []}
    (whole,) = client.chat.completions.create(**ask).choices
    assert (whole.message.role, whole.message.content) == ("assistant", expected.text)
    positions = zip(whole.logprobs.content, expected.token_ids, expected.logprobs, strict=True)
    for entry, token, scores in positions:
        assert entry.logprob == scores[token].logprob
        best = sorted((score.logprob for score in scores.values()), reverse=True)[:3]
        assert [top.logprob for top in entry.top_logprobs] == best

    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    assert choices[0].delta.role == "assistant" and choices[0].logprobs.content
    assert "".join(choice.delta.content for choice in choices) == expected.text
    assert [entry for c in choices for entry in c.logprobs.content] == whole.logprobs.content
    assert [c.finish_reason for c in choices if c.finish_reason] == [expected.finish_reason]


@pytest.mark.parametrize(
    ("path", "asked"), [(COMPLETIONS, {"prompt": PROMPT}), (CHAT, {"messages": HELLO})]
)
def test_fields_that_ask_for_nothing_change_nothing(server, path, asked):
    body = asked | {"n": 2, "seed": 3, "top_k": 40, "max_tokens": 8}
    harmless = {
        **{"user": "me", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"},
        **{"request_id": "harmless", "prediction": {"type": "content", "content": "a"}},
        **{"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}},
        **{"best_of": 2, "suffix": "", "echo": False, "length_penalty": 1.0, "priority": 0},
        **{"spaces_between_special_tokens": True, "include_reasoning": True, "vllm_xargs": {}},
        **{"logit_bias": {}, "stop": [], "stream_options": None, "guided_json": None},
        **{"top_k": 40.0, "max_tokens": 8.0},
    }
    assert server.ask(path, body | harmless)["choices"] == server.ask(path, body)["choices"]


def test_continuous_usage_counts_every_event(server):
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    body = {"prompt": PROMPT, "stream": True, "stream_options": options, "return_token_ids": True}
    tokens = 0
    for event in server.ask(COMPLETIONS, body | {"ignore_eos": True}):
        tokens += sum(len(choice["token_ids"]) for choice in event["choices"])
        assert event["usage"]["completion_tokens"] == tokens
    assert tokens == 16


def test_the_longest_prompts_that_lm_eval_sends_are_scored(server):
    """It cuts them to one token less than its `max_length`."""
    body = {"prompt": [[7] * 255, [8] * 255], "max_tokens": 1, "logprobs": 1, "echo": True}
    choices = server.ask(COMPLETIONS, body | {"temperature": 0, "seed": 1234})["choices"]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [256, 256]


def test_only_completions_stop_at_16_tokens(server):
    assert server.ask(CHAT, {"messages": HELLO, "ignore_eos": True})["usage"]["total_tokens"] == 256
    usage = server.ask(COMPLETIONS, {"prompt": PROMPT, "ignore_eos": True})["usage"]
    assert usage["completion_tokens"] == 16


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(client, llm, max_tokens):
    params = octavo.SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)
    (expected,) = llm.generate(PROMPT, params, use_tqdm=False)
    tokens, scores = expected.prompt_token_ids, expected.prompt_logprobs
    ask = {"model": "tiny", "prompt": tokens, "echo": True, "logprobs": 1, "temperature": 0, "n": 2}
    answer = client.completions.create(**ask, max_tokens=max_tokens)
    assert answer.usage.completion_tokens == 2 * max_tokens
    streamed = client.completions.create(**ask, max_tokens=max_tokens, stream=True)
    for choice in [*answer.choices, *(chunk.choices[0] for chunk in streamed)]:
        assert choice.text == PROMPT + expected.outputs[0].text * max_tokens
        got = choice.logprobs
        assert len(got.tokens) == len(tokens) + max_tokens
        assert got.token_logprobs[0] is None and got.top_logprobs[0] is None
        for i in range(1, len(tokens)):
            assert got.token_logprobs[i] == scores[i][tokens[i]].logprob
            assert max(got.top_logprobs[i].values()) == max(s.logprob for s in scores[i].values())
            assert choice.text.startswith(got.tokens[i], got.text_offset[i])


def test_streamed_text_is_never_cut_inside_a_character(server, llm):
    letters = server.ask("/tokenize", {"prompt": "你好世界🙂🙃", "add_special_tokens": False})
    params = {"allowed_token_ids": letters["tokens"], "temperature": 50, "seed": 2}
    text = complete(llm, PROMPT, max_tokens=200, **params).text
    stop = next(letter for letter in reversed(dict.fromkeys(text)) if letter != "\ufffd")
    body = {"prompt": PROMPT, "max_tokens": 200, "stop": stop, "stream": True, **params}
    choices = [event["choices"][0] for event in server.ask(COMPLETIONS, body)]
    assert "".join(choice["text"] for choice in choices) == text[: text.index(stop)] != ""
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", stop)
    server.wait_for_load(0, 0)


def test_a_full_prefix_hit_gives_the_same_answer_and_salts_keep_tenants_apart(server):
    def ask(**fields):
        body = {"prompt": list(range(100, 164)), "temperature": 0, **fields}
        answer = server.ask(COMPLETIONS, body)
        return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    answers = [ask(cache_salt=salt) for salt in ("a", "a", "b", None)]
    assert [cached for _, cached in answers] == [0, 48, 0, 0]
    assert all(choices == answers[0][0] for choices, _ in answers)
    (scored,), _ = ask(prompt_logprobs=0)
    assert len(scored["prompt_logprobs"]) == 64 and ask(prompt_logprobs=0)[0] == [scored]


def test_a_custom_template_gets_its_kwargs_and_never_evaluates_users_text(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }}|{{ messages[0].content }}{{ mood.__class__.__mro__ if pry }}")
    with serve(tiny_model, "--chat-template", template) as server:
        body = {"messages": [{"role": "user", "content": "{{ 7 * 7 }}"}]}
        body["chat_template_kwargs"] = {"mood": "{{ 1 + 1 }}"}
        tokens = server.ask("/tokenize", body)["tokens"]
        assert server.ask("/detokenize", {"tokens": tokens})["prompt"] == "{{ 1 + 1 }}|{{ 7 * 7 }}"
        assert server.ask(CHAT, body | {"max_tokens": 1})["usage"]["prompt_tokens"] == len(tokens)
        body["chat_template_kwargs"]["pry"] = True
        status, message = server.refusal(CHAT, body)
        assert status == 400 and "unsafe" in message


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    server.ask(COMPLETIONS, {"prompt": [9] * 40, "max_tokens": 10, "ignore_eos": True})
    gained = {name: value - before[name] for name, value in server.metrics().items()}
    assert gained["prompt_tokens_total"] == gained["prefix_cache_queries_total"] == 40
    assert gained["generation_tokens_total"] == 10
    assert gained["inter_token_latency_seconds_count"] == 9
    names = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    assert [gained[f"{name}_seconds_count"] for name in names] == [1, 1, 1]
    queued, first, last = (gained[f"{name}_seconds_sum"] for name in names)
    assert 0 < queued < first <= last + 1e-9
    assert {"gpu_cache_usage_perc", "num_preemptions_total", "prefix_cache_hits_total"} < {*gained}


def test_a_request_has_an_id_and_one_log_line_without_its_text(server, client):
    headers = {"X-Request-Id": "mine-1"}
    answer = client.completions.create(model="tiny", prompt="a secret", extra_headers=headers)
    assert (answer.id, answer._request_id) == ("cmpl-mine-1", "mine-1")
    server.logged(r"request mine-1: POST /v1/completions 200 .* tokens in")
    server.refusal(COMPLETIONS, {"prompt": "a", "stop": ["a secret", ""]}, {"X-Request-Id": "bad"})
    server.logged(r"request bad: POST /v1/completions 400")
    server.logged(r"load: \d+ running, \d+ waiting.* cache ")
    log = "".join(server.log)
    assert log.count("mine-1") == 1 and "secret" not in log


def test_sentencepieces_first_space_is_in_no_text_or_offset(model_copy):
    checkpoints.save_tokenizer(model_copy, checkpoints.sentencepiece_tokenizer())
    with serve(model_copy) as server:
        tokens = server.ask("/tokenize", {"prompt": "a b", "add_special_tokens": False})["tokens"]
        assert server.ask("/detokenize", {"tokens": tokens})["prompt"] == "a b"
        echo = {"echo": True, "logprobs": 0, "max_tokens": 0}
        for prompt, text, offsets in [
            ("a b", "a b", [0, 0, 0, 1, 2]),
            ([checkpoints.BOS, *tokens], "a b", [0, 0, 0, 1, 2]),
            ("a</s>b", "a</s>b", [0, 0, 0, 1, 5, 5]),
        ]:
            (choice,) = server.ask(COMPLETIONS, echo | {"prompt": prompt})["choices"]
            assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


def test_a_prompt_that_is_too_long_gets_openais_words_and_code(client):
    for create, asked in (
        (client.completions.create, {"prompt": ["a", " the" * 300]}),
        (client.chat.completions.create, {"messages": [{"role": "user", "content": " the" * 300}]}),
    ):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 256") as raised:
            create(model="tiny", **asked)
        assert raised.value.code == "context_length_exceeded"


def test_special_tokens_in_messages_are_text_unless_a_flag_says_otherwise(server, tiny_model):
    body = {"messages": [{"role": "user", "content": "</s>"}]}
    assert server.ask("/tokenize", body)["tokens"].count(checkpoints.EOS) == 1
    with serve(tiny_model, "--special-tokens-in-messages") as trusting:
        assert trusting.ask("/tokenize", body)["tokens"].count(checkpoints.EOS) == 2


def test_a_templates_refusal_names_the_flag_that_replaces_it(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    status, message = server.refusal(CHAT, {"messages": HELLO, "tools": tools})
    assert status == 400 and "--chat-template" in message

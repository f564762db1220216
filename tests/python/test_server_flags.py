"""vLLM's flags for a proxy's prefix, for requests' defaults and for a quieter log."""

import pytest
from serving import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Client, conversing, serve

TEMPLATE = "{{ mood }} {{ tone }} {{ enable_thinking }} {{ messages[0].content }}"
DEFAULTS = '{"mood": "calm", "tone": "dry", "enable_thinking": false}'


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["--chat-template", TEMPLATE, "--default-chat-template-kwargs", DEFAULTS]
    flags += ["--root-path", "/llm/", "--return-tokens-as-token-ids"]
    flags += ["--disable-log-stats", "--log-interval", 0.001, "--enable-request-id-headers"]
    flags += ["--async-scheduling", "--override-generation-config.max_new_tokens", 200]
    with serve(tiny_model, *flags) as running:
        yield running


def text_of(server, tokens):
    return server.ask("/detokenize", {"tokens": tokens})["prompt"].removesuffix(" the cat")


def test_routes_answer_with_the_root_path_and_without(server):
    behind = Client(server.port, "/llm")
    for path in ("/v1/models", "/v1/models/tiny", "/version"):
        assert behind.ask(path) == server.ask(path)
    assert behind.ask(CHAT, conversing(CHAT))["choices"]
    assert behind.exchange(MESSAGES, {})[2] == server.exchange(MESSAGES, {})[2]
    for path in ("/llm", "/llmv1/models", "/llm/llm/health"):
        assert server.refusal(path)[0] == 404


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "calm dry False"), ({"mood": "", "tone": None, "enable_thinking": True}, " dry True")],
)
def test_a_requests_template_variables_win_over_the_defaults(server, own, expected):
    for path in (CHAT, RESPONSES, MESSAGES):
        body = conversing(path, chat_template_kwargs=own)
        tokens = server.ask(f"{path}/render", body)["token_ids"]
        assert text_of(server, tokens) == expected
    body = {"messages": HELLO, "chat_template_kwargs": own}
    assert server.ask("/tokenize", body)["tokens"] == tokens
    assert server.ask(f"{MESSAGES}/count_tokens", body) == {"input_tokens": len(tokens)}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "high"}),
        (RESPONSES, {"reasoning": {"effort": "high"}}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_a_request_for_reasoning_wins_over_a_default_against_it(server, path, fields):
    tokens = server.ask(f"{path}/render", conversing(path, **fields))["token_ids"]
    assert text_of(server, tokens) == "calm dry True"


@pytest.mark.parametrize("own", [None, False])
def test_tokens_are_named_by_id_unless_a_request_says_no(server, own):
    asked = {"return_tokens_as_token_ids": own, "allowed_token_ids": [70], "max_tokens": 1}
    expected = "token_id:70" if own is None else text_of(server, [70])
    (choice,) = server.ask(COMPLETIONS, asked | {"prompt": "a", "logprobs": 0})["choices"]
    assert choice["logprobs"]["tokens"] == [expected]
    (choice,) = server.ask(CHAT, conversing(CHAT, logprobs=True, **asked))["choices"]
    assert choice["logprobs"]["content"][0]["token"] == expected


def test_without_stats_requests_are_still_logged_and_counted(server):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    assert server.exchange(COMPLETIONS, body, {"X-Request-Id": "own"})[1]["X-Request-Id"] == "own"
    assert server.metrics()["generation_tokens_total"] >= 200
    server.logged("request own: ")
    assert "load: " not in "".join(server.log)


@pytest.mark.parametrize(("asked", "given"), [(None, 200), (4, 4), (220, 200)])
def test_the_operators_max_new_tokens_is_a_limit(server, asked, given):
    answer = server.ask(COMPLETIONS, {"prompt": "a", "max_tokens": asked, "ignore_eos": True})
    assert answer["usage"]["completion_tokens"] == given


def test_a_flag_that_changes_nothing_is_in_the_timed_log(server):
    assert any("Z INFO octavo: --async-scheduling changes nothing" in line for line in server.log)

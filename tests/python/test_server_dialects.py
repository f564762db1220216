"""What chat, Responses and Messages have in common."""

import contextlib
import json

import pytest
import templates
from scripted import CITY, call, serve_scripted, think
from serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    MESSAGES,
    RESPONSES,
    ROOMY,
    conversing,
    events,
    serve,
)

NEW_ROUTES = [RESPONSES, MESSAGES]
FUNCTION = {"name": "weather", "description": "Now.", "parameters": CITY}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION, "strict": False}],
    MESSAGES: [{"input_schema": CITY, "description": "Now.", "name": "weather"}],
}
ASKS = {"role": "user", "content": "And then?"}
ANSWERS = {"role": "assistant", "content": "Cold."}


def one_conversation():
    """In each dialect: a system prompt, then a thought, text and two calls, and their results."""
    rule, cities = "Be brief. " * 5, {"first": "Oslo", "second": "北京"}
    made = {
        id_: {"name": "weather", "arguments": json.dumps({"city": c})} for id_, c in cities.items()
    }
    calls = [{"id": id_, "type": "function", "function": f} for id_, f in made.items()]
    chat = [
        {"role": "system", "content": rule},
        *(*HELLO, ANSWERS, ASKS),
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id_, "content": "snow"} for id_ in cities),
    ]
    items = [
        *(*HELLO, ANSWERS, ASKS),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": id_, **f} for id_, f in made.items()),
        *({"type": "function_call_output", "call_id": id_, "output": "snow"} for id_ in cities),
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        *(
            {"type": "tool_use", "id": id_, "name": "weather", "input": {"city": city}}
            for id_, city in cities.items()
        ),
    ]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "snow"} for id_ in cities]
    messages = [*HELLO, ANSWERS, ASKS, {"role": "assistant", "content": blocks}]
    messages.append({"role": "user", "content": results})
    return {
        CHAT: conversing(CHAT, chat, tools=TOOLS[CHAT]),
        RESPONSES: conversing(RESPONSES, items, tools=TOOLS[RESPONSES], instructions=rule),
        MESSAGES: conversing(MESSAGES, messages, tools=TOOLS[MESSAGES], system=rule),
    }


@pytest.mark.parametrize("family", templates.FAMILIES)
def test_one_conversation_has_the_same_tokens_and_cache_in_every_dialect(tiny_model, family):
    flags = ("--chat-template", templates.FAMILIES[family], "--tool-call-parser", "hermes")
    with serve(tiny_model, *ROOMY, *flags) as server:
        bodies = one_conversation()
        first, *others = (server.ask(f"{path}/render", body) for path, body in bodies.items())
        assert others == [first, first]
        chat, response, message = (server.ask(path, body)["usage"] for path, body in bodies.items())
    whole_pages = (len(first["token_ids"]) - 1) // 16 * 16
    assert chat["prompt_tokens_details"]["cached_tokens"] == 0
    assert response["input_tokens_details"]["cached_tokens"] == whole_pages
    assert message["cache_read_input_tokens"] == whole_pages > 200


def test_effort_reaches_the_template_from_every_dialect(scripted):
    for effort, end in (("high", "assistant "), ("none", "assistant <think></think>")):
        for path, fields in {
            CHAT: {"reasoning_effort": effort},
            RESPONSES: {"reasoning": {"effort": effort}},
            MESSAGES: {"output_config": {"effort": effort}},
        }.items():
            prompt = scripted.prompt(path, conversing(path, **fields))
            assert prompt.startswith(f"<s>effort {effort}</s>") and prompt.endswith(end)


def test_without_flags_only_the_new_routes_parse_and_start_up_says_so(tiny_model, tmp_path):
    with serve_scripted(tiny_model, tmp_path) as scripted:
        server, said = scripted.server, think("Hm.") + call("weather", city="Oslo")
        scripted.says(said)
        server.logged(f"parsers for {CHAT}: tool calls: none, reasoning: none")
        server.logged(f"{RESPONSES} and {MESSAGES}: tool calls: hermes, reasoning: qwen3")
        chat = server.ask(CHAT, conversing(CHAT, max_tokens=200))
        assert chat["choices"][0]["message"] == {"role": "assistant", "content": said}
        response, message = (
            server.ask(path, conversing(path, max_tokens=200, tools=TOOLS[path]))
            for path in NEW_ROUTES
        )
        status, refusal = server.refusal(CHAT, conversing(CHAT, thinking_token_budget=5))
    assert [each["type"] for each in response["output"]] == ["reasoning", "function_call"]
    assert [each["type"] for each in message["content"]] == ["thinking", "tool_use"]
    assert status == 400 and "--reasoning-parser" in refusal


def test_chat_streams_a_hermes_calls_arguments_only_with_the_flag(scripted, tiny_model, tmp_path):
    said = call("weather", city="7" * 100)

    def cut_short(running):
        running.says(said)
        ask = {"model": "tiny", "messages": HELLO, "tools": TOOLS[CHAT], "max_tokens": 80}
        (whole,) = running.openai.chat.completions.create(**ask).choices
        with running.openai.chat.completions.stream(**ask) as stream:
            (streamed,) = [e for e in stream if e.type == "chunk"][-1].snapshot.choices
        assert whole.finish_reason == streamed.finish_reason == "length"
        arguments = [each.function.arguments for each in whole.message.tool_calls or ()]
        assert arguments == [each.function.arguments for each in streamed.message.tool_calls or ()]
        return whole.message.content, arguments

    content, arguments = cut_short(scripted)
    assert said.startswith(content) and content.endswith("7") and not arguments
    flags = ("--tool-call-parser", "hermes", "--stream-tool-arguments")
    with serve_scripted(tiny_model, tmp_path, *flags) as streaming:
        assert cut_short(streaming) == (None, [content[content.index('{"city"') :]])
        body = conversing(CHAT, max_tokens=200, tools=TOOLS[CHAT], stop="777")
        assert streaming.server.ask(CHAT, body)["choices"][0]["finish_reason"] == "length"


def test_a_stream_that_waits_long_is_opened_and_kept_alive(tiny_model, tmp_path):
    with serve_scripted(tiny_model, tmp_path, "--max-num-seqs", 1) as scripted:
        server, ask = scripted.server, {"model": "tiny", "messages": HELLO, "max_tokens": 9}
        scripted.says({"the cat": "Yes."})
        server.ask(MESSAGES, ask)
        with (
            contextlib.closing(server.start(COMPLETIONS, ENDLESS)) as in_the_only_seat,
            contextlib.ExitStack() as held,
        ):
            server.wait_for_load(1, 0)
            enter = held.enter_context
            chat = enter(contextlib.closing(server.start(CHAT, ask | {"stream": True})))
            raw = enter(contextlib.closing(server.start(MESSAGES, ask | {"stream": True})))
            message = enter(scripted.anthropic.messages.stream(**ask))
            response = enter(scripted.openai.responses.stream(model="tiny", input=HELLO))
            early = [next(response).type for _ in range(3)]
            assert early == ["response.created", *["response.in_progress"] * 2]
            assert next(message).type == "message_start"
            pinged = raw.getresponse()  # Each stream has its own clock, so this one's is awaited.
            opening = b"".join(pinged.readline() for _ in range(6))
            server.wait_for_load(1, 4)
            in_the_only_seat.close()

            assert response.get_final_response().output_text == "Yes."
            final = message.get_final_message()
            assert final.content[0].text == "Yes." and final.usage.cache_read_input_tokens == 16
            assert final.usage == scripted.anthropic.messages.create(**ask).usage
            kinds = [event["type"] for event in events(opening + pinged.read())]
            assert kinds[:2] == ["message_start", "ping"] and kinds.count("message_start") == 1
            assert events(chat.getresponse().read())[0]["choices"][0]["delta"]["role"]


@pytest.fixture(scope="module")
def limited(tiny_model):
    limits = ("--max-queue-len", 1, "--max-body-bytes", "100K", "--max-request-memory", "1M")
    with serve(tiny_model, *ROOMY, *limits) as running:
        yield running


@pytest.mark.parametrize("path", NEW_ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_aborts(tiny_model, path, stream):
    endless = conversing(path, max_tokens=390_000, ignore_eos=True, stream=stream)
    with serve(tiny_model, *ROOMY, "--max-queue-len", 1) as server:
        with contextlib.closing(server.start(path, endless)):
            server.wait_for_load(1, 0)
            for each in (path, f"{path}/render", f"{MESSAGES}/count_tokens"):
                assert server.refusal(each, b"not even read")[0] == 503
        server.wait_for_load(0, 0)
        server.logged(f"POST {path} disconnected")
        assert b'finished_reason="abort",model_name="tiny"} 1' in server.fetch("/metrics")[1]


@pytest.mark.parametrize("path", NEW_ROUTES)
def test_limits_metrics_and_the_log_are_those_of_chat(limited, path):
    assert limited.refusal(path, conversing(path, user="a" * 2**17))[0] == 413
    assert limited.refusal(path)[0] == 405
    for body, words in [
        (conversing(path, max_tokens=100_000, ignore_eos=True), "--max-request-memory"),
        (b"[" * 10_000, "nested"),
        (b'{"input": "\xff"}', "UTF-8"),
    ]:
        status, message = limited.refusal(path, body)
        assert status == 400 and words in message

    before = limited.metrics()
    usage = limited.ask(path, conversing(path, ignore_eos=True, cache_salt=path))["usage"]
    gained = {name: value - before[name] for name, value in limited.metrics().items()}
    assert gained["prompt_tokens_total"] == usage["input_tokens"]
    assert gained["generation_tokens_total"] == usage["output_tokens"] == 8
    assert gained["request_success_total"] == gained["time_to_first_token_seconds_count"] == 1
    limited.logged(f"POST {path} 200 .* {usage['input_tokens']} tokens in, 8 out")

"""Whatever the server returns can be sent back to it, whatever the template's habits."""

import json
import random

import pytest
from serving import CHAT, HELLO
from templates import FAMILIES
from test_server_agents import LINES, NO_THOUGHT, TAGS, TOOLS, start_agent

THOUGHT = ["<think>", LINES[3], "</think>", "\n\n"]
CALL = [TAGS[0], *LINES[:2], TAGS[1]]
SCRIPTS = [
    ["Wait."],
    [*THOUGHT, "Wait."],
    CALL,
    ["Wait.", *CALL],
    [*THOUGHT, "Wait.", *CALL],
    ["<think>", LINES[3], *CALL],
]


@pytest.fixture(scope="module")
def replies(tiny_model, tmp_path_factory):
    """Every script, cut at every token, and sampled calls."""
    with start_agent(tiny_model, tmp_path_factory.mktemp("agent"), "hermes added") as agent:
        asks = [
            agent.script(*script) | {"max_tokens": length}
            for script in SCRIPTS
            for length in range(1, len(script) + 2)
        ]
        asks.append(
            {"tool_choice": "required", "temperature": 3, "n": 24, "max_tokens": 300} | NO_THOUGHT
        )
        body = {"messages": HELLO, "tools": TOOLS, "seed": 0}
        choices = [c for ask in asks for c in agent.server.ask(CHAT, body | ask)["choices"]]
    messages = [choice["message"] for choice in choices]
    assert {len(message.get("tool_calls", ())) for message in messages} >= {0, 1, 2}
    assert any(message["content"] and "tool_calls" in message for message in messages)
    assert any(message["content"] == "" and "reasoning" in message for message in messages)
    assert any(TAGS[0] in (message["content"] or "") for message in messages)
    return messages


def turns(replies, generator):
    """A conversation as it grows, each time that it is the model's turn."""
    messages = [{"role": generator.choice(["system", "developer"]), "content": "Be brief."}]
    messages.append({"role": "user", "content": "question 0"})
    for turn, reply in enumerate(generator.sample(replies, 5), start=1):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"result {turn}.{place};"}
            for place, call in enumerate(reply.get("tool_calls", ()))
        ]
        generator.shuffle(results)
        messages += [reply, *(results or [{"role": "user", "content": f"question {turn}"}])]
        yield messages


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_accepted_as_history_and_reach_the_prompt(
    tiny_model, tmp_path, replies, family
):
    generator = random.Random(0)
    with start_agent(tiny_model, tmp_path, "hermes added", FAMILIES[family]) as agent:
        ask = agent.server.ask
        for messages in (each for _ in range(20) for each in turns(replies, generator)):
            body = {"messages": messages, "tools": TOOLS[2:], "return_token_ids": True}
            (choice,) = ask(CHAT, body | {"max_tokens": 1})["choices"]
            prompt = ask("/detokenize", {"tokens": choice["prompt_token_ids"]})["prompt"]
            texts = [(message["content"] or "").strip() for message in messages]
            texts += [
                json.dumps(json.loads(call["function"]["arguments"]), ensure_ascii=False)
                for message in messages
                for call in message.get("tool_calls", ())
            ]
            for text in filter(None, texts):
                assert prompt.count(text) >= texts.count(text), (text, prompt)

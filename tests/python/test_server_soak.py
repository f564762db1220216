"""Seeded traffic with disconnects and bad requests, on a pool small enough to preempt.

OCTAVO_SOAK_REQUESTS sets its length. With `-s`, it prints what happened.
"""

import asyncio
import collections
import json
import os
import random

import aiohttp
import pytest
from checkpoints import (
    CONFIG,
    THREE_GROUPS,
    VOCAB_SIZE,
    hybrid_weights,
    save_safetensors,
    write_json,
)
from running import ids, load
from serving import CHAT, COMPLETIONS, MESSAGES, PATIENCE, RESPONSES, events, serve

import octavo

REQUESTS = int(os.environ.get("OCTAVO_SOAK_REQUESTS", "600"))
ROUNDS, CLIENTS, PAGES = 10, 32, 40
WORDS = ["the", "cat", "sat", "你好", "🙂", "hat"]
SPOILERS = [{"top_k": 0.01}, {"logit_bias": {VOCAB_SIZE: 1}}, {"n": 999}, {"tools": [{}]}]


def make_request(draw):
    params = {
        "seed": draw.randrange(2**32),
        "n": draw.choice([1, 1, 1, 3]),
        "max_tokens": draw.randint(1, 80),
        "temperature": draw.choice([0, 0.8, 1.5]),
        "top_k": draw.choice([0, 20]),
        "frequency_penalty": draw.choice([0, 0.5]),
        "stop": draw.choice([None, ["e", "at"]]),
    }
    body = params | {"stream": draw.random() < 0.5, "return_token_ids": True}
    body["cache_salt"] = draw.choice(["a", "b"])
    path = draw.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES])
    content = " ".join(draw.choices(WORDS, k=draw.randint(1, 15)))
    messages = [{"role": "user", "content": content}]
    if path in (RESPONSES, MESSAGES):
        del body["n"], body["return_token_ids"], params["n"]
    if path == RESPONSES:
        body["max_output_tokens"] = body.pop("max_tokens")
        return path, body | {"input": messages}, params
    if path != COMPLETIONS:
        return path, body | {"messages": messages}, params
    prefix = [draw.randrange(2, 6)] * draw.choice([0, 32, 64])
    prompt = prefix + draw.choices(range(VOCAB_SIZE), k=draw.randint(1, 60))
    params["logprobs"] = draw.choice([None, 1])
    return COMPLETIONS, body | params | {"prompt": prompt}, params


def answer_alone(llm, path, body, params):
    params = octavo.SamplingParams(**params)
    if path == COMPLETIONS:
        (output,) = llm.generate(ids(body["prompt"]), params, use_tqdm=False)
    else:
        (output,) = llm.chat(body.get("input") or body["messages"], params, use_tqdm=False)
    if path in (RESPONSES, MESSAGES):
        (only,) = output.outputs
        return only.text, len(only.token_ids), only.finish_reason == "length"
    return {
        each.index: [
            each.text,
            each.token_ids,
            [at[t].logprob for t, at in zip(each.token_ids, each.logprobs or (), strict=False)],
            each.finish_reason,
        ]
        for each in output.outputs
    }


def joined_response(parts):
    response = parts[-1].get("response", parts[0])
    text = "".join(item["content"][0]["text"] for item in response["output"])
    assert len(parts) == 1 or text == "".join(part.get("delta", "") for part in parts)
    return text, response["usage"]["output_tokens"], response["status"] == "incomplete"


def joined_message(parts):
    if len(parts) == 1:
        blocks, end = parts[0]["content"], parts[0]
    else:
        blocks, end = [part.get("delta", {}) for part in parts], parts[-2] | parts[-2]["delta"]
    text = "".join(block.get("text", "") for block in blocks)
    return text, end["usage"]["output_tokens"], end["stop_reason"] == "max_tokens"


def joined_choices(parts):
    answers = collections.defaultdict(lambda: ["", [], [], None])
    for choice in (choice for part in parts for choice in part["choices"]):
        message, answer = choice.get("delta") or choice.get("message"), answers[choice["index"]]
        assert answer[3] is None
        answer[0] += message["content"] if message else choice["text"]
        answer[1] += choice["token_ids"]
        answer[2] += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
        answer[3] = choice["finish_reason"]
    return dict(answers)


async def play_round(url, seeds, tally):
    """Returns each good request, with the answer that it got."""
    answered = []

    async def post(session, path, body):
        async with session.post(url + path, json=body) as response:
            return response.status, await response.read()

    async def client(session):
        for seed in seeds:
            draw = random.Random(seed)
            path, body, params = make_request(draw)
            fate = draw.choices(["good", "bad", "rude"], [7, 1, 2])[0]
            if fate == "bad":
                assert (await post(session, path, body | draw.choice(SPOILERS)))[0] == 400
            elif fate == "rude":
                limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
                long = body | {limit: 150, "ignore_eos": True, "stop": None}
                try:
                    await asyncio.wait_for(post(session, path, long), draw.uniform(0, 0.5) ** 2)
                except asyncio.TimeoutError:
                    fate = "disconnected"
            else:
                status, data = await post(session, path, body)
                assert status == 200, data
                parts = events(data) if body["stream"] else [json.loads(data)]
                join = {RESPONSES: joined_response, MESSAGES: joined_message}
                answered.append((path, body, params, join.get(path, joined_choices)(parts)))
            tally[fate] += 1

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return answered


@pytest.fixture(params=["full", "three-groups"])
def model_and_pages(request, model_copy):
    if request.param == "full":
        return model_copy, PAGES
    config = CONFIG | THREE_GROUPS
    write_json(model_copy / "config.json", config)
    save_safetensors(model_copy / "model.safetensors", hybrid_weights(config))
    return model_copy, PAGES // 2  # The pool also gets a state for each page.


def test_soak(model_and_pages):
    model, pages = model_and_pages
    alone = load(model, kv_cache_dtype="fp8", enable_prefix_caching=False, max_num_seqs=1)
    flags = ("--num-gpu-blocks-override", pages, "--max-num-batched-tokens", 48)
    flags += ("--max-stored-bytes", "20K")  # So that it is full early on.
    flags += ("--kv-offloading-size", 1 / 1024)  # Likewise.
    tally, resident = collections.Counter(), []
    with serve(model, *flags, "--kv-cache-dtype", "fp8") as server:
        for first in range(ROUNDS):
            seeds = iter(range(first, REQUESTS, ROUNDS))
            for path, body, params, answer in asyncio.run(play_round(server.url, seeds, tally)):
                assert answer == answer_alone(alone, path, body, params), body
            server.wait_for_load(0, 0)
            resident.append(round(server.metrics()["process_resident_memory_bytes"] / 2**20, 1))
        preemptions = server.metrics()["num_preemptions_total"]
        assert server.metrics()["prefix_cache_hits_total"] > 0
        assert server.metrics()["external_prefix_cache_hits_total"] > 0
        assert server.metrics()["octavo:host_cache_usage_perc"] == 0
    print(f"\n{dict(tally)}, {preemptions:.0f} preemptions, resident MiB by round: {resident}")
    assert tally.total() == REQUESTS and tally["disconnected"] and preemptions
    assert resident[-1] - resident[ROUNDS // 2 - 1] < 4

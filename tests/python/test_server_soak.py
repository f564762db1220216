"""Seeded traffic with disconnects and bad requests, on a pool small enough to preempt.

OCTAVO_SOAK_REQUESTS sets its length. With `-s`, it prints what happened.
"""

import asyncio
import collections
import json
import os
import random

import aiohttp
from checkpoints import VOCAB_SIZE
from running import ids, load
from serving import CHAT, COMPLETIONS, PATIENCE, events, serve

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
    if draw.random() < 0.5:
        content = " ".join(draw.choices(WORDS, k=draw.randint(1, 15)))
        return CHAT, body | {"messages": [{"role": "user", "content": content}]}, params
    prefix = [draw.randrange(2, 6)] * draw.choice([0, 32, 64])
    prompt = prefix + draw.choices(range(VOCAB_SIZE), k=draw.randint(1, 60))
    params["logprobs"] = draw.choice([None, 1])
    return COMPLETIONS, body | params | {"prompt": prompt}, params


def answer_alone(llm, body, params):
    params = octavo.SamplingParams(**params)
    if "messages" in body:
        (output,) = llm.chat(body["messages"], params, use_tqdm=False)
    else:
        (output,) = llm.generate(ids(body["prompt"]), params, use_tqdm=False)
    return {
        each.index: [
            each.text,
            each.token_ids,
            [at[t].logprob for t, at in zip(each.token_ids, each.logprobs or (), strict=False)],
            each.finish_reason,
        ]
        for each in output.outputs
    }


def joined(parts):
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
                long = body | {"max_tokens": 150, "ignore_eos": True, "stop": None}
                try:
                    await asyncio.wait_for(post(session, path, long), draw.uniform(0, 0.5) ** 2)
                except asyncio.TimeoutError:
                    fate = "disconnected"
            else:
                status, data = await post(session, path, body)
                assert status == 200, data
                parts = events(data) if body["stream"] else [json.loads(data)]
                answered.append((body, params, joined(parts)))
            tally[fate] += 1

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return answered


def test_soak(tiny_model):
    alone = load(tiny_model, kv_cache_dtype="fp8", enable_prefix_caching=False, max_num_seqs=1)
    flags = ("--num-gpu-blocks-override", PAGES, "--max-num-batched-tokens", 48)
    tally, resident = collections.Counter(), []
    with serve(tiny_model, *flags, "--kv-cache-dtype", "fp8") as server:
        for first in range(ROUNDS):
            seeds = iter(range(first, REQUESTS, ROUNDS))
            for body, params, answer in asyncio.run(play_round(server.url, seeds, tally)):
                assert answer == answer_alone(alone, body, params), body
            server.wait_for_load(0, 0)
            resident.append(round(server.metrics()["process_resident_memory_bytes"] / 2**20, 1))
        preemptions = server.metrics()["num_preemptions_total"]
    print(f"\n{dict(tally)}, {preemptions:.0f} preemptions, resident MiB by round: {resident}")
    assert tally.total() == REQUESTS and tally["disconnected"] and preemptions
    assert resident[-1] - resident[ROUNDS // 2 - 1] < 4

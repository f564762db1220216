"""How many tokens a second the server streams on one core, with the model's time taken out.

The real server runs on a stand-in engine that only hands out ready-made events. Its client is
`octavo bench serve`'s, in another process and, if there is one, on another core.
"""

import argparse
import asyncio
import dataclasses
import logging
import multiprocessing
import os
import random
import signal
import threading
import time
import types
from concurrent.futures import ProcessPoolExecutor

import uvloop

from octavo._model import load_model
from octavo._options import EngineOptions
from octavo._server.lifecycle import Server, bind
from octavo._server.options import ServerOptions
from octavo.bench._load import client
from octavo.bench._load.workloads import Ask


class Event:
    __slots__ = ("finish_reason", "id", "token")
    logprobs, num_cached_tokens, queue_seconds = None, 0, 0.0

    def __init__(self, id_, token, finish_reason):
        self.id, self.token, self.finish_reason = id_, token, finish_reason


class InstantEngine:
    """Once every stream has arrived, each step gives each of them a token.

    With a `rate` in tokens a second, steps fall due by the clock, whether or not the server keeps
    up. Without one, each poll is one step.
    """

    def __init__(self, streams, length, vocab_size, rate):
        draw = random.Random(0).randrange
        self.steps = [
            [Event(id_, draw(vocab_size), reason) for id_ in range(streams)]
            for reason in [*[None] * (length - 1), "length"]
        ]
        self.steps_per_second = rate and rate / streams
        self.missing, self.taken = streams, 0
        self.all_here = threading.Event()

    def add(self, requests):
        self.missing -= len(requests)
        if not self.missing:
            self.start, self.start_cpu = time.perf_counter(), time.process_time()
            self.all_here.set()

    def poll(self, timeout):
        if not self.all_here.wait(timeout):
            return []
        if self.taken >= len(self.steps):
            time.sleep(timeout)
            return []
        due = self.taken + 1
        if self.steps_per_second:
            time.sleep(max(self.start + due / self.steps_per_second - time.perf_counter(), 0))
            due = max(due, int((time.perf_counter() - self.start) * self.steps_per_second))
        steps, self.taken = self.steps[self.taken : due], due
        return [event for step in steps for event in step]

    def info(self):
        return types.SimpleNamespace(token_capacity=2**31)

    def stats(self):
        return types.SimpleNamespace(running=0, waiting=0, steps=self.taken)


def read_streams(port, streams, length):
    target = client.Target(f"http://127.0.0.1:{port}", None, 120, chat=True, model="instant")
    asks = [Ask("Hello", length)] * streams
    timings = uvloop.run(client.send_all(target, asks, [0] * streams, None, lambda: None))
    assert not any(timing.error for timing in timings)
    return sum(t.output_tokens for t in timings), sum(len(t.arrivals) for t in timings)


async def measure(model, clients, streams, length, rate):
    engine = InstantEngine(streams, length, model.vocab_size, rate)
    options = ServerOptions(model_names=["instant"], model_root="", log_interval=3600)
    listener = bind("127.0.0.1", 0)
    server = Server(dataclasses.replace(model, engine=engine), options)
    serving = asyncio.create_task(server.serve(listener))
    await asyncio.sleep(0.1)
    reading = clients.submit(read_streams, listener.getsockname()[1], streams, length)
    tokens, events = await asyncio.wrap_future(reading)
    wall, cpu = time.perf_counter() - engine.start, time.process_time() - engine.start_cpu
    signal.raise_signal(signal.SIGTERM)
    await serving
    assert tokens == streams * length
    offered = f"{rate:,}" if rate else "lockstep"
    print(f"{streams:7} {offered:>10} {tokens / wall:14,.0f} {tokens / cpu:14,.0f}", end="")
    print(f" {tokens / events:13.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--tokens", type=int, default=200_000, help="in each measurement")
    parser.add_argument("--rates", type=int, nargs="+", default=[0, 40_000, 150_000])
    args = parser.parse_args()

    logging.getLogger("octavo").setLevel(logging.WARNING)
    model = load_model(EngineOptions(args.model, device="cpu", num_gpu_blocks_override=16))
    model.engine.close()  # Only the tokenizer and the chat template are wanted.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    spawn = multiprocessing.get_context("spawn")
    print("streams  offered/s  tokens/wall s   tokens/CPU s  tokens/event")
    with ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, cores[-1:])) as clients:
        for streams in args.streams:
            for rate in args.rates:
                uvloop.run(measure(model, clients, streams, args.tokens // streams, rate))


if __name__ == "__main__":
    main()

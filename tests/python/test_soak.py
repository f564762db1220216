"""The engine under a long, uneven load, with FP8, prefix hits, a host tier, aborts and preemption.

Run with -s to see the figures.
"""

import collections
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    THREE_GROUPS,
    VOCAB_SIZE,
    hybrid_weights,
    save_safetensors,
    tiny_weights,
    write_json,
)
from running import load, wait_until_idle

from octavo._core import engine as native

REQUESTS = {"cpu": 400, "cuda": 20_000}
SAMPLE_OF_EACH_KIND = {"cpu": 12, "cuda": 200}
SHAPE = CONFIG | {
    "torch_dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 384,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
WINDOWS = {
    "architectures": ["MistralForCausalLM"],
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 50,
}
HYBRID = THREE_GROUPS | {
    "sliding_window": 50,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 16,
}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
PAGE, PAGES, STEP_TOKENS = 16, 320, 384
MOST_IN_FLIGHT, WAVE = 400, 1000  # Requests.
HOST_GIB = 1 / 64  # A few times the pool, and much less than all that the requests compute.
SHORTEST_SCORED = 24  # Tokens. The error of a shorter answer varies too much.
PATIENCE = 60
SAMPLING = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    {"temperature": 0, "repetition_penalty": 1.5},
)


@dataclass
class Case:
    config: dict
    make_weights: Callable = tiny_weights
    pages: int = PAGES
    longest_answer: int = 80
    speculation: Callable = lambda folder: None


CASES = {
    "full": Case(SHAPE),
    "windows": Case(SHAPE | WINDOWS),
    # Its pool also has room for states, and its requests grow in one group of three. Preemption
    # takes fewer pages and longer answers.
    "three-groups": Case(SHAPE | HYBRID, hybrid_weights, pages=PAGES // 2, longest_answer=200),
}
CASES["three-groups-ngram"] = replace(
    CASES["three-groups"],
    speculation=lambda _: {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False},
)
# The same weights in 16 bits draft for those in FP8.
CASES["windows-draft-model"] = replace(
    CASES["windows"], speculation=lambda folder: {"model": folder, "num_speculative_tokens": 3}
)


@dataclass
class Job:
    prompt: list
    options: dict
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ending: str | None = None
    was_aborted: bool = False
    was_paused: bool = False
    cached_tokens: int = 0
    last_round: int = 0

    def kind(self):
        return "paused" if self.was_paused else "hit" if self.cached_tokens else "plain"

    def check_ending(self):
        stops, most = self.options["stop_token_ids"], self.options["max_tokens"]
        stopped_at = [n for n, token in enumerate(self.tokens, start=1) if token in stops]
        assert stopped_at == ([len(self.tokens)] if self.ending == "stop" else []), self
        is_right = {
            "length": len(self.tokens) == most,
            "stop": len(self.tokens) <= most,
            "abort": self.was_aborted and len(self.tokens) < most,
        }
        assert is_right[self.ending], self


def make_jobs(count, longest_answer, draw):
    def tokens(least, most):
        return draw.choices(range(VOCAB_SIZE), k=draw.randint(least, most))

    prefixes = collections.deque((tokens(PAGE, 6 * PAGE) for _ in range(12)), maxlen=12)
    for number in range(count):
        if number % 50 == 0:
            prefixes.append(tokens(PAGE, 6 * PAGE))
        is_long = number % 40 == 20
        own = tokens(2 * STEP_TOKENS, 3 * STEP_TOKENS) if is_long else tokens(1, 80)
        options = {
            "seed": number,
            "max_tokens": draw.randint(1, longest_answer),
            "stop_token_ids": tokens(0, 2),
            "logprobs": draw.choice([None, 0, 0, 3]),
        }
        yield Job(draw.choice([[], draw.choice(prefixes)]) + own, options | draw.choice(SAMPLING))


class Soak:
    def __init__(self, engine, jobs):
        self.engine, self.jobs = engine, jobs
        self.live = {}
        self.step_sizes = set()
        """Tokens a step, averaged over the steps between two polls."""
        self._stats = engine.stats()
        # A round ends when a request gets a second step. One that misses a round was preempted,
        # or waited for a frame that was being copied.
        self._round = 1

    def run(self, draw):
        """The requests in flight swell from 1 to hundreds, and ebb again, in each wave."""
        wave = min(WAVE, len(self.jobs))
        requests = [
            native.Request(id=id_, prompt=job.prompt, **job.options)
            for id_, job in enumerate(self.jobs)
        ]
        for id_, job in enumerate(self.jobs):
            tide = math.sin(math.pi * (id_ % wave) / wave) ** 0.5
            self._drain_below(int(MOST_IN_FLIGHT**tide))
            self.engine.add([requests[id_]])
            self.live[id_] = job
            if id_ and draw.random() < 0.2:
                victim = draw.choice(list(self.live))
                self.live[victim].was_aborted = True
                self.engine.abort([victim])
        self._drain_below(1)

    def _drain_below(self, limit):
        while len(self.live) >= limit:
            events = self.engine.poll(PATIENCE)
            assert events, f"the engine is stuck with {len(self.live)} requests"
            before, now = self._stats, self.engine.stats()
            self._stats = now
            assert (
                now.free_pages + now.cached_pages + now.held_pages == self.engine.info().num_pages
            )
            on_host = now.free_host_pages + now.cached_host_pages + now.held_host_pages
            assert on_host == self.engine.info().num_host_pages
            if steps := now.steps - before.steps:
                self.step_sizes.add((now.computed_tokens - before.computed_tokens) // steps)
            for event in events:
                self._take(event)

    def _take(self, event):
        job = self.live.get(event.id)
        assert job, f"request {event.id} has an event after its end"
        if event.token is not None:
            self._round += job.last_round == self._round and event.draft_depth == 0
            job.was_paused |= 0 < job.last_round < self._round - 1
            job.last_round, job.cached_tokens = self._round, event.num_cached_tokens
            job.tokens.append(event.token)
            if job.options["logprobs"] is not None:
                job.logprobs.append(event.logprobs.logprob)
        if event.finish_reason:
            assert event.finish_reason != "error", event.message
            job.ending = event.finish_reason
            del self.live[event.id]


def choose_sample(jobs, of_each_kind, draw):
    """Some that were paused, some that hit the prefix cache, some others, and long prompts."""
    kinds = {kind: [] for kind in ("paused", "hit", "plain", "long")}
    for job in jobs:
        if len(job.logprobs) >= SHORTEST_SCORED:
            kinds["long" if len(job.prompt) > STEP_TOKENS else job.kind()].append(job)
    chosen = {k: draw.sample(some, min(len(some), of_each_kind)) for k, some in kinds.items()}
    print("sample:", ", ".join(f"{len(some)} {kind}" for kind, some in chosen.items()))
    assert all(chosen.values())
    return [job for some in chosen.values() for job in some]


def score_alone(llm, prompt, answer):
    """The answer's log-probabilities. It is read and not drawn, so it cannot take another turn."""
    engine = llm._model.engine
    text = prompt + answer
    engine.add([native.Request(id=0, prompt=text, seed=0, max_tokens=1, prompt_logprobs=0)])
    (event,) = engine.poll(PATIENCE)
    assert event.finish_reason == "length", event.message
    return [position.logprob for position in event.prompt_logprobs[-len(answer) :]]


def with_wrong_page(prompt, draw):
    """The first page holds other tokens, as if it were another request's."""
    return draw.choices(range(VOCAB_SIZE), k=min(PAGE, len(prompt))) + prompt[PAGE:]


def distances(answers, references):
    """For each answer, the root mean square of its differences."""
    pairs = zip(answers, references, strict=True)
    return np.array([np.mean(np.subtract(*pair) ** 2) ** 0.5 for pair in pairs])


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def start(case, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("soak")
    write_json(folder / "config.json", case.config)
    save_safetensors(folder / "model.safetensors", case.make_weights(case.config, spread=0.07))
    sizes = {
        "block_size": PAGE,
        "num_gpu_blocks_override": case.pages,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": STEP_TOKENS,
    }

    def start(speculates=False, **options):
        drafts = case.speculation(folder) if speculates else None
        return load(
            folder,
            device=device,
            skip_tokenizer_init=True,
            speculative_config=drafts,
            **sizes | options,
        )

    return start


def test_a_soak_returns_every_page_and_changes_no_answer(case, start, device):
    draw = random.Random(0)
    jobs = list(make_jobs(REQUESTS[device], case.longest_answer, draw))
    llm = start(speculates=True, **FP8, kv_offloading_size=HOST_GIB)
    engine = llm._model.engine
    soak = Soak(engine, jobs)
    soak.run(draw)
    wait_until_idle(llm)
    assert not engine.poll(0)

    stats, endings = engine.stats(), collections.Counter(job.ending for job in jobs)
    print(f"\n{engine.info().kernels}, {engine.weight_kinds()} weights: {dict(endings)}")
    print(
        f"{stats.steps} steps of {min(soak.step_sizes)} to {max(soak.step_sizes)} tokens "
        f"({len(soak.step_sizes)} sizes seen), {stats.preemptions} preemptions, "
        f"{stats.prefix_hits} of {stats.prefix_queries} prompt tokens from the prefix cache, "
        f"{stats.host_hits} from the host; {stats.host_stores} stores, {stats.host_loads} loads "
        f"and {stats.host_waits} waits; "
        f"{sum(stats.accepted_drafts)} of {stats.drafts} drafts accepted"
    )
    for job in jobs:
        job.check_ending()
    assert set(endings) == {"length", "stop", "abort"}
    assert any(job.ending == "abort" and job.tokens for job in jobs)
    assert 0 < sum(job.was_paused for job in jobs) <= stats.preemptions + stats.host_waits
    assert stats.preemptions > 0
    assert (0 < sum(stats.accepted_drafts) < stats.drafts) == (engine.info().max_drafts > 0)
    assert stats.prefix_hits > 0 and stats.host_hits > 0
    assert stats.host_stores > engine.info().num_host_pages > engine.info().num_pages
    assert (stats.saved_states > 0) == engine.info().has_states

    check_answers(choose_sample(jobs, SAMPLE_OF_EACH_KIND[device], draw), start, device, draw)


def check_answers(sample, start, device, draw):
    """A GPU's rounding depends on the batch, and FP8 amplifies that. At worst two runs round
    independently, and so lie √2 times as far from each other as from a 16-bit run."""
    narrow, wide = (start(**options, enable_prefix_caching=False) for options in (FP8, {}))
    alone = [score_alone(narrow, job.prompt, job.tokens) for job in sample]
    errors = distances([job.logprobs for job in sample], alone)
    yardstick = distances([score_alone(wide, job.prompt, job.tokens) for job in sample], alone)
    faulty = [score_alone(narrow, with_wrong_page(job.prompt, draw), job.tokens) for job in sample]
    control = distances(faulty, alone)

    bound = math.sqrt(2) * yardstick.max()
    for name, values in {"soak": errors, "16 bits": yardstick, "a wrong page": control}.items():
        print(
            f"{name} against FP8 alone, RMS an answer: median {np.median(values):.4f}, "
            f"worst {values.max():.4f}, {np.mean(values > bound):.0%} over the bound of {bound:.4f}"
        )
    assert errors.max() <= (0 if device == "cpu" else bound)
    assert np.median(errors) <= math.sqrt(2) * np.median(yardstick)
    assert np.mean(control > bound) > 0.5

"""What Prometheus reads: the series of vLLM's Grafana dashboard, and errors."""

import contextlib

import pytest
from serving import CHAT, COMPLETIONS, ENDLESS, ROOMY, conversing, serve

QUANTILES = ("bucket", "sum", "count")
# The series that the dashboard's queries read. Each query selects by `model_name`.
DASHBOARD = [
    *(f"e2e_request_latency_seconds_{part}" for part in QUANTILES),
    *(f"time_to_first_token_seconds_{part}" for part in QUANTILES),
    *(f"inter_token_latency_seconds_{part}" for part in QUANTILES),
    *(f"request_time_per_output_token_seconds_{part}" for part in QUANTILES),
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
    *("request_prompt_tokens_bucket", "request_generation_tokens_bucket"),
    *(f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")),
    "request_max_num_generation_tokens_sum",
]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, *ROOMY, "--max-num-seqs", 4, "--max-queue-len", 6) as running:
        yield running


@contextlib.contextmanager
def gains(server):
    """Fills a dict with what each series gained, by its name and its labels but `model_name`."""

    def read():
        return {
            (s.name, *(v for k, v in sorted(s.labels.items()) if k != "model_name")): s.value
            for s in server.samples()
        }

    gained, before = {}, read()
    yield gained
    gained |= {key: value - before[key] for key, value in read().items()}


@contextlib.contextmanager
def full(server):
    with contextlib.closing(server.start(COMPLETIONS, ENDLESS | {"n": 6})):
        server.wait_for_load(4, 2)
        yield
    server.wait_for_load(0, 0)


def test_every_series_of_vllms_dashboard_has_data(server):
    # A short answer can reach a busy server all at once, and then takes no time to decode.
    server.ask(CHAT, conversing(CHAT, max_tokens=3000, ignore_eos=True))
    with full(server):
        samples = [s for s in server.samples() if s.labels.get("model_name") == "tiny" and s.value]
    for name in DASHBOARD:
        found = [sample for sample in samples if sample.name == f"vllm:{name}"]
        assert found, name
        if name.endswith("_bucket"):
            assert "+Inf" in [sample.labels["le"] for sample in found]
    endings = [s.labels["finished_reason"] for s in samples if "request_success" in s.name]
    assert "length" in endings


def test_lengths_count_completions_and_the_longest_counts_prompts(server):
    asked = {"prompt": [[9] * 40, [8] * 3], "n": 3, "max_tokens": 60, "seed": 1}
    rarely = {"allowed_token_ids": list(range(20, 30)), "stop_token_ids": [20]}
    with gains(server) as gained:
        answer = server.ask(COMPLETIONS, asked | rarely | {"return_token_ids": True})
    lengths = [len(choice["token_ids"]) for choice in answer["choices"]]
    assert len(set(lengths[:3])) > 1
    for name, values in {
        "prompt_tokens": [40] * 3 + [3] * 3,
        "generation_tokens": lengths,
        "max_num_generation_tokens": [max(lengths[:3]), max(lengths[3:])],
    }.items():
        assert gained[f"vllm:request_{name}_sum",] == sum(values)
        assert gained[f"vllm:request_{name}_count",] == len(values)
        for bound in (1, 2, 5, 10, 20, 50, 200_000):
            within = sum(value <= bound for value in values)
            assert gained[f"vllm:request_{name}_bucket", f"{bound}.0"] == within


@pytest.mark.parametrize("tokens", [1, 10])
def test_a_requests_phases_add_up(server, tokens):
    with gains(server) as gained:
        server.ask(COMPLETIONS, {"prompt": [9] * 40, "max_tokens": tokens, "ignore_eos": True})

    def seconds(name):
        assert gained[f"vllm:{name}_seconds_count",] == 1
        return gained[f"vllm:{name}_seconds_sum",]

    queue, prefill, decode = (seconds(f"request_{p}_time") for p in ("queue", "prefill", "decode"))
    first = seconds("time_to_first_token")
    assert 0 < queue < queue + prefill < first
    assert first + decode == pytest.approx(seconds("e2e_request_latency"), abs=1e-9)
    assert decode == pytest.approx(gained["vllm:inter_token_latency_seconds_sum",], abs=1e-9)
    each = decode / (tokens - 1) if tokens > 1 else 0
    assert seconds("request_time_per_output_token") == pytest.approx(each, abs=1e-9)


def test_refusals_are_counted_in_series_that_were_there_before(server):
    with gains(server) as gained:
        for number in range(3):
            server.refusal(f"/nowhere/{number}")
            server.refusal(COMPLETIONS, {"prompt": "a", "model": f"other-{number}"})
        server.refusal(COMPLETIONS, {"prompt": "a", "top_p": 2})
        with full(server):
            server.refusal(COMPLETIONS, {"prompt": "a"})
            assert server.fetch("/health")[0] == 503  # An answer to a probe, and no refusal.
    errors = {key[1:]: n for key, n in gained.items() if n and "request_errors" in key[0]}
    assert errors == {
        ("unknown_route", "404"): 3,
        ("unknown_model", "404"): 3,
        ("invalid_value", "400"): 1,
        ("queue_full", "503"): 1,
    }
    assert gained["vllm:admission_rejections_total", "max_num_queued_reqs"] == 1

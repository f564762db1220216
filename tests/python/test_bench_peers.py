import json

import pytest
import torch

from octavo._cli import main
from octavo.attention import Attention, KvCache
from octavo.bench._attention import chart, peers
from octavo.bench._attention.problem import Problem
from octavo.bench._attention.workloads import Requests, Workload

REQUESTS = [[2, 20, 45], [3, 1, 70], [1, 33, 33]]


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "bfloat16"])
def test_the_peers_judge_agrees_with_the_reference_kernels(dtype):
    workload = Workload("w", tuple(Requests(*row) for row in REQUESTS), heads=4, kv_heads=2)
    problem = Problem(workload, dtype, head_dim=64, page_size=16, device="cpu")
    assert [group.requests.query_tokens for group in problem.groups] == [1, 20, 33]

    cache = KvCache(*problem.cache)
    attention = Attention(cache, num_heads=4, kernels="reference")
    page_ids = torch.cat([group.pages.flatten() for group in problem.groups])
    offsets = [0, 1, 2, 3, 23, 43, 76], [0, 5, 10, 15, 18, 21, 24]
    attention.plan(offsets[0], [70, 70, 70, 45, 45, 33], offsets[1], page_ids)
    out = attention.run(problem.q.float(), cache)
    assert problem.error_of(out) < 1e-5
    assert problem.error_of(out.roll(1, dims=0)) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(("math", "limit"), [("exact", 0.005), ("fast", 0.06)])
def test_peers_compute_the_same_attention(math, limit, tmp_path, capsys):
    workloads, out, plot = (tmp_path / name for name in ("in.json", "out.json", "chart.png"))
    entry = {"name": "mixed", "heads": [32, 8], "requests": REQUESTS}
    workloads.write_text(json.dumps({"workloads": [entry]}))
    files = ["--workloads", workloads, "--json", out, "--plot", plot]
    assert main(["bench", "attention", "--math", math, *map(str, files)]) == 0

    report = json.loads(out.read_text())
    timed = report["results"][0]["peers"]
    assert timed.keys() == report["peers"].keys() >= {"cuDNN"}
    assert all(0 < peer.get("error", 1) < limit for peer in timed.values()), timed
    assert "FlashInfer" in timed or "FlashInfer is not timed" in capsys.readouterr().err
    assert plot.stat().st_size > 0


def test_a_peers_fastest_right_way_counts_and_the_failures_are_named(monkeypatch):
    monkeypatch.setattr(peers, "_time", lambda calls, ran, _: peers.Measurement(calls, *ran, 4))
    ways = {
        "slow": lambda: (3, 0.002),
        "refused": lambda: int("x"),
        "wrong": lambda: (1, float("nan")),
        "quick": lambda: (2, 0.04),
    }
    best, failures = peers.measure(peers.Peer("peer", "1", lambda _: ways), None)
    assert best.calls == "quick"
    assert list(failures) == ["refused", "wrong"]
    assert failures["refused"].startswith("ValueError")


def test_the_chart_shows_ratios_and_leaves_out_failures(tmp_path):
    def result(name, flashinfer):
        timed = {"FlashInfer": flashinfer, "cuDNN": {"time_us": 7}}
        return {"name": name, "time_us": 8, "peers": timed}

    report = {
        "device": "GPU",
        "kv_cache_dtype": "fp8_e4m3",
        "math": "exact",
        "peers": {"FlashInfer": "1.2", "cuDNN": "3.4"},
        "results": [result("first", {"time_us": 10}), result("second", {"failures": {}})],
    }
    chart.draw(report, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert (drawn.count("<!-- 1.25 -->"), drawn.count("<!-- 0.88 -->")) == (1, 2)
    assert "FlashInfer 1.2" in drawn
    assert "nan" not in drawn

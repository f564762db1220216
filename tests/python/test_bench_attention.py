import json

import pytest

import octavo
from octavo._cli import main
from octavo.bench._attention.workloads import (
    BUILT_IN,
    Requests,
    Workload,
    draw_workloads,
    read_workloads,
)

SMALL = {"name": "small", "heads": [4, 2], "requests": [[3, 1, 70], [1, 20, 45]]}


@pytest.fixture
def write(tmp_path):
    def write(document, encoding="utf-8"):
        path = tmp_path / "workloads.json"
        path.write_text(document if isinstance(document, str) else json.dumps(document), encoding)
        return path

    return write


def bench(*arguments):
    return main(["bench", "attention", *map(str, arguments)])


def test_a_sweep_is_seeded_varied_and_valid():
    workloads = draw_workloads(30)
    assert workloads[:9] == draw_workloads(9)
    assert {w.heads // w.kv_heads for w in workloads} >= {1, 5, 7, 8}
    assert all(1 <= r.query_tokens <= r.kv_tokens for w in workloads for r in w.requests)


@pytest.mark.parametrize(
    ("dtype", "size", "planner"), [("fp8_e5m2", 1, "host"), ("bfloat16", 2, "device")]
)
def test_measures_the_chosen_workloads(device, dtype, size, planner, write, tmp_path, capsys):
    path = write({"workloads": [SMALL, {**SMALL, "name": "other"}]})
    out = tmp_path / "out.json"
    options = ["--device", device, "--kv-cache-dtype", dtype, "--head-dim", 64, "--page-size", 3]
    options += ["--planner", planner]
    assert bench("--workloads", path, "--json", out, "--only", "sm*", "--no-peers", *options) == 0

    report = json.loads(out.read_text())
    (result,) = report.pop("results")
    assert report.pop("device")
    assert report == {
        "version": 1,
        "octavo": octavo.__version__,
        "kv_cache_dtype": dtype,
        "math": "exact",
        "planner": planner,
        "head_dim": 64,
        "page_size": 3,
        "peers": {},
    }
    assert {key: result[key] for key in SMALL} == SMALL
    assert result["kernels"].startswith(device)
    assert 0.0005 < result["error"] <= 0.004  # rounding the output to BF16 alone gives 0.17%
    assert result["error_tokens"] > 1
    moved = 2 * 255 * 2 * 64 * size + 2 * 23 * 4 * 64 * 2
    assert result["tb_per_s"] * result["time_us"] * 1e6 == pytest.approx(moved)
    assert f"{result['error']:.2%}" in capsys.readouterr().out


def test_flops_count_only_the_visible_pairs():
    workload = Workload("w", (Requests(2, 3, 5), Requests(1, 1, 7)), heads=4, kv_heads=1)
    assert workload.flops(head_dim=10) == (2 * (3 + 4 + 5) + 7) * 4 * 10 * 4


def test_built_in_workloads_survive_a_file(write):
    entries = [
        {"name": w.name, "heads": [w.heads, w.kv_heads], "requests": w.requests} for w in BUILT_IN
    ]
    assert read_workloads(write({"version": 1, "about": "", "workloads": entries})) == BUILT_IN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_files_saved_on_windows(write, encoding):
    (workload,) = read_workloads(write({"workloads": [SMALL]}, encoding))
    assert workload.requests == ((3, 1, 70), (1, 20, 45))


def with_fields(**fields):
    return {"workloads": [{**SMALL, **fields}]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"workloads": [', "is not valid JSON"),
        ([SMALL], "must be an object with 'workloads'"),
        ({"workloads": []}, "at least one workload"),
        ({"version": 2, "workloads": [SMALL]}, "it has version 2"),
        ({"workloads": [SMALL, SMALL]}, "two workloads are named 'small'"),
        ({"workloads": [{"name": "a", "heads": [1, 1]}]}, "workload 1 has no 'requests'"),
        (with_fields(head_dim=64), "unknown key 'head_dim'"),
        (with_fields(name=3), "the name of workload 1"),
        (with_fields(heads=[3, 2]), "not a multiple of 2"),
        (with_fields(heads=8), "must be [query_heads, kv_heads]"),
        (with_fields(requests=[]), "at least one row"),
        (with_fields(requests=[1, 1, 70]), "must be [count, query_tokens, kv_tokens]"),
        (with_fields(requests=[[0, 1, 70]]), "but is [0, 1, 70]"),
        (with_fields(requests=[[1, 1.5, 70]]), "whole numbers"),
        (with_fields(requests=[[1, 80, 70]]), "kv_tokens includes the query tokens"),
        (with_fields(requests=[[2**30, 1, 2**30]]), "MiB of host memory"),
    ],
)
def test_bad_file_gets_one_line(write, capsys, document, message):
    assert bench("--device", "cpu", "--workloads", write(document)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bad_arguments_fail_before_measuring(tmp_path, capsys):
    for arguments, message in [
        (["--workloads", tmp_path / "absent.json"], "cannot read"),
        (["--json", tmp_path / "absent" / "out.json"], "cannot write"),
        (["--plot", tmp_path / "chart.png"], "peers, which need a GPU"),
        (["--only", "decode"], "no workload matches 'decode'; there are decode-1x4k"),
    ]:
        assert bench("--device", "cpu", *arguments) == 1
        printed = capsys.readouterr()
        assert message in printed.err
        assert not printed.out

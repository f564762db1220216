"""What a batch's output keeps when a run is interrupted, fails, or never starts."""

import json
import signal
from pathlib import Path

import pytest
from batches import Batch, encoded, request
from running import finish
from serving import wait_for

FAULTY = Path(__file__).with_name("faulty_server.py")
LINES = [request(f"line {n}", seed=n if n % 2 else None) for n in range(12)]
# Under FAULTY, this one waits in the tokenizer until the test lets it go on.
HELD = request("held", prompt="7" * 100_001, truncate_prompt_tokens=5)
MIXED = [*LINES[:4], b"not JSON", HELD, LINES[0], *LINES[4:]]


@pytest.fixture
def batch(tiny_model, tmp_path):
    batch = Batch(tiny_model, tmp_path)
    batch.write(MIXED)
    return batch


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    """The same batch, run without interruption."""
    batch = Batch(tiny_model, tmp_path_factory.mktemp("whole"))
    batch.write(MIXED)
    batch.run()
    return batch


def start_all_but_the_held(batch):
    process = batch.start(program=(FAULTY, batch.input.parent))
    wait_for(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") == 14)
    return process


def successes(batch):
    lines = batch.output.read_bytes().splitlines()
    return {line for line in lines if json.loads(line)["error"] is None}


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_results_and_resumes(batch, whole, cause):
    process = start_all_but_the_held(batch)
    process.send_signal(cause)
    status, _, err = finish(process)
    if cause != signal.SIGKILL:
        assert status == 128 + cause and "14 of 15 results are saved, and --resume" in err
    kept = successes(batch)
    assert len(kept) == 12

    assert "13 succeeded, 2 failed" in batch.run("--resume")
    assert batch.answers() == whole.answers()
    assert kept < successes(batch)  # With their random request ids, so none was made again.


@pytest.mark.parametrize("cut", [-1, -40, 5])
def test_a_line_that_was_cut_short_is_run_again(batch, whole, cut):
    first, second, *_ = whole.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + second[:cut])
    batch.run("--resume")
    assert batch.answers() == whole.answers()
    assert (second.strip() in successes(batch)) == (cut == -1)


def test_resuming_runs_lines_that_were_mended_or_added(batch, whole):
    batch.output.write_bytes(whole.output.read_bytes().replace(b"\n", b"\r\n"))
    respaced = [json.dumps(line, separators=(" , ", " : ")).encode() for line in LINES]
    batch.write([request("new"), HELD, *respaced])
    assert "14 succeeded, 0 failed" in batch.run("--resume")
    assert successes(whole) < successes(batch) and batch.results()[0]["custom_id"] == "new"


@pytest.mark.parametrize(
    ("flags", "lines", "status", "words"),
    [
        (["--max-model-len", "32k"], MIXED, 1, "32000"),
        (["-i", "absent.jsonl"], MIXED, 1, "absent.jsonl"),
        (["-i", "http://127.0.0.1:1/in.jsonl"], MIXED, 2, "--input-file: a URL is not supported"),
        (["-o", "http://127.0.0.1:1/out.jsonl"], MIXED, 2, "--output-file: a URL is not supported"),
        ([], [json.dumps(LINES[0]).encode("utf-16")], 1, "is a batch request; line 1: not valid"),
        ([], [LINES], 1, "one JSON object a line"),
        ([], [b"\r".join(map(encoded, LINES))], 1, "LF or CRLF"),
        ([], [], 1, "in.jsonl is empty"),
        ([], [b"", b" "], 1, "in.jsonl is empty"),
        (
            ["--resume"],
            [request("line 0", top_k=1), *MIXED[1:]],
            1,
            "line 1: this result is not of",
        ),
        (["--resume", "--served-model-name", "other"], MIXED, 1, "to the model other"),
    ],
)
def test_a_run_that_cannot_start_leaves_the_output(batch, whole, flags, lines, status, words):
    batch.write(lines)
    batch.output.write_bytes(whole.output.read_bytes())
    assert words in batch.run(*flags, status=status)
    assert batch.output.read_bytes() == whole.output.read_bytes()


def test_neither_the_input_nor_another_file_is_taken_for_the_output(batch):
    before = batch.input.read_bytes()
    batch.output.hardlink_to(batch.input)
    assert "is the input too" in batch.run(status=1) and batch.input.read_bytes() == before
    batch.output.unlink()
    batch.output.write_text("my notes")
    assert "line 1: not a result" in batch.run("--resume", status=1)
    assert batch.output.read_text() == "my notes"


def test_a_second_run_is_refused_and_a_failed_engine_ends_the_first(batch):
    process = start_all_but_the_held(batch)
    assert "another run is writing" in batch.run(status=1)
    (batch.input.parent / "fail").touch()
    status, _, err = finish(process)
    assert status == 1 and "octavo: error: the engine failed" in err and len(batch.results()) == 14


def test_a_failed_write_leaves_whole_lines(batch, whole):
    limited = "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    program = ("-Bc", f"{limited}; from octavo._cli import main; sys.exit(main())")
    assert f"cannot write {batch.output}: File too large" in batch.run(status=1, program=program)
    assert 0 < len(batch.results()) < len(MIXED)
    batch.run("--resume")
    assert batch.answers() == whole.answers()

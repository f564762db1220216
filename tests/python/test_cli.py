"""The `octavo` command, as a subprocess."""

import argparse
import json
import signal

import pytest
from checkpoints import CONFIG, edit_json, write_json
from running import complete, finish, load, run_python, start_python

import octavo
from octavo._cli.flags import count
from octavo.bench.throughput import _random_prompts

CPU = ["--device", "cpu", "--num-gpu-blocks-override", "256"]


def command(*arguments, **environment):
    return run_python("-m", "octavo", *arguments, **environment)


@pytest.fixture
def endless(model_copy):
    """A command that streams for much longer than a test may take."""
    edit_json(model_copy / "config.json", eos_token_id=None, max_position_embeddings=10**6)
    edit_json(model_copy / "tokenizer_config.json", eos_token=None)
    arguments = ["generate", model_copy, "a", "--max-tokens=900k", "--device=cpu"]
    process = start_python("-m", "octavo", *arguments)
    assert process.stdout.read(1)
    yield process
    process.kill()


def test_prompts_print_in_order(tiny_model):
    prompts = ["the cat sat on the mat " * 8, "你好", "a"]
    flags = ["--max_tokens", "12", "--temperature=0", "--kv-cache-dtype", "fp8", *CPU]
    flags += ["--max-num-batched-tokens", "8", "--no-enable_prefix_caching", "--trust-remote-code"]
    status, out, err = command("generate", tiny_model, prompts[0], *flags, *prompts[1:])
    llm = load(tiny_model, kv_cache_dtype="fp8")
    texts = [complete(llm, prompt, temperature=0, max_tokens=12).text for prompt in prompts]
    assert (status, out) == (0, "".join(text + "\n" for text in texts)), err
    assert "kernels: cpu" in err
    assert "tokens/s" in err.splitlines()[-1]
    assert "fp8_e4m3, 512.0 KiB for 4,096 tokens" in err.splitlines()[-1]


def test_a_prompt_that_looks_like_a_flag_on_an_ascii_terminal(tiny_model):
    arguments = ["generate", *CPU, "--seed=3", "--max-tokens=30", "--", tiny_model, "--a_b"]
    status, out, err = command(*arguments, PYTHONIOENCODING="ascii")
    text = complete(load(tiny_model, seed=3), "--a_b", max_tokens=30).text
    assert not text.isascii()
    assert (status, out) == (0, text.encode("ascii", "replace").decode() + "\n"), err


def test_ctrl_c(endless):
    endless.send_signal(signal.SIGINT)
    status, _, err = finish(endless)
    assert status == 130
    assert "Traceback" not in err


def test_a_closed_pipe(endless):
    endless.stdout.close()
    assert endless.wait(60) == 141
    with endless.stderr:
        assert endless.stderr.read().decode().splitlines()[-1].startswith("octavo: cache: ")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["x" * 300], 1, "shorten the prompt"),
        (["a", "--temperature", "nan"], 1, "temperature"),
        (["a", "--max-model-len", "32k"], 1, "32000"),
        (["a", "--tensor-parallel-size", "3"], 1, "tensor_parallel_size is 3"),
        (["a", "--hf-overrides", '{"clip_qkv": true}'], 1, "clip_qkv"),
        (["a", "--num-gpu-blocks-override", "100m"], 1, "lower num_gpu_blocks_override"),
        (["a", "--hf-overrides", "{"], 2, "not JSON"),
        (["a", "--max-tokens", "0"], 2, "--max-tokens"),
        (["a", "--enable-lora"], 2, "--enable-lora"),
        ([], 2, "PROMPT"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_take_one_line(tiny_model, arguments, status, words):
    result = command("generate", tiny_model, *CPU, *arguments)
    assert result[:2] == (status, "")
    lines = result[2].splitlines()
    assert all(line.startswith("octavo: ") for line in lines)
    assert lines[-1].startswith("octavo: error: ")
    assert words in lines[-1]


def test_help_and_version():
    assert command("--version")[:2] == (0, f"octavo {octavo.__version__}\n")
    assert "throughput" in command("bench", "--help")[1]
    assert "--workloads" in command("bench", "attention", "--help")[1]
    assert "--no-enable-prefix-caching" in command("generate", "--help")[1]
    assert command()[0] == command("bench")[0] == command("serve")[0] == 2


def test_the_servers_libraries_are_installed():
    """Without them, its own tests are skipped."""
    for words in (["serve"], ["bench", "serve"]):
        status, out, err = command(*words, "--help")
        assert status == 0 and "--api-key" in out, err


def test_sizes():
    assert list(map(count, ["512", "32k", "32K", "1.5k", "1M"])) == [512, 32000, 32768, 1500, 2**20]
    for text in ["", "-1", "1.5", "k", "1g"]:
        with pytest.raises(argparse.ArgumentTypeError):
            count(text)


def test_bench_throughput_needs_only_a_config(tmp_path, device):
    write_json(tmp_path / "config.json", CONFIG)
    flags = [
        "--input-len=20",
        "--output-len=10",
        "--num-prompts=6",
        "--json",
        tmp_path / "out.json",
    ]
    flags += ["--load-format=dummy", "--num-gpu-blocks-override=64", f"--device={device}"]
    status, out, err = command("bench", "throughput", tmp_path, *flags)
    assert status == 0, err
    assert "output tokens/s" in out
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["format_version"] == 1
    assert result["kernels"].startswith(device)
    assert result["options"]["enable_prefix_caching"] is False
    assert result["output_tokens_per_second"] * result["seconds"] == pytest.approx(60)
    assert result["experts_reached"] is None
    assert (result["cache_tokens"], result["cache_requests"]) == (1024, 4)


def test_bench_throughput_counts_the_experts_that_steps_reach(tmp_path, device):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    write_json(
        tmp_path / "config.json", CONFIG | experts | {"architectures": ["MixtralForCausalLM"]}
    )
    flags = ["--input-len=1", "--output-len=10", "--num-prompts=1", "--load-format=dummy"]
    flags += ["--num-gpu-blocks-override=64", f"--device={device}"]
    status, out, err = command("bench", "throughput", tmp_path, *flags)
    assert status == 0, err
    assert "a step reached 2.0 of a layer's experts" in out


def test_bench_throughput_refuses_lengths_that_would_be_cut(tiny_model):
    status, _, err = command("bench", "throughput", tiny_model, "--output-len=200", *CPU)
    assert status == 1
    assert "add up to 328" in err


def test_random_prompts_are_distinct():
    prompts = _random_prompts(number=9, length=2, vocab_size=3, seed=0)
    assert sorted(p.token_ids for p in prompts) == [[a, b] for a in range(3) for b in range(3)]


def test_the_real_model_by_its_hub_name(hub_model):
    arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is", *CPU]
    status, out, err = command("generate", *arguments, "--max-tokens=4", "--temperature=0")
    assert status == 0, err
    assert out.startswith(" Paris")

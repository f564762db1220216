"""vLLM's command lines: its flags, its spellings and its config files."""

import logging
import shlex
from pathlib import Path

import pytest
from running import load, one_line_error, run_python

from octavo._cli import _parse
from octavo._cli.flags import engine_options
from octavo._cli.serve import server_options
from octavo._vllm import page, table
from octavo._vllm.rules import RULES, SUPPORTED

CONFIG = """\
# As in vLLM's recipes.
model: org/name
kv-cache-dtype: fp8
max_num_batched_tokens: 8192
max-model-len: 10K
async-scheduling: true
enable-lora: false
no-enable-prefix-caching: true
enforce-eager: yes
enable-chunked-prefill: false
strict-fields: false
compilation-config: '{"pass_config": {"fuse_allreduce_rms": true}}'
revision: 1.10
api-key: [0123, second]
served-model-name:
  - one
  - two
tokenizer:
hf-overrides:
  rope_theta: 1e6
  rope_scaling: {rope_type: yarn, factor: 4.0}
"""
FLAGS = """org/name --kv-cache-dtype fp8 --max-num-batched-tokens 8192 --max-model-len 10240
    --no-enable-prefix-caching --enforce-eager --no-enable-chunked-prefill --revision 1.10
    --api-key 0123 second --served-model-name one two
    --hf-overrides '{"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'"""


def serve(line):
    args = _parse(["serve", *shlex.split(line)])
    engine = engine_options(args)
    return engine, server_options(args, engine)


def refusal(capsys, line, command="serve"):
    with pytest.raises(SystemExit) as stop:
        _parse([command, *shlex.split(line)])
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'c.yaml'}"

    return write


def test_the_table_and_the_parser_agree(capsys):
    with pytest.raises(SystemExit):
        _parse(["serve", "--help"])
    own = {word.strip("[],")[2:] for word in capsys.readouterr().out.split() if "--" in word[:3]}
    assert SUPPORTED - own == {"model"}
    assert not own & RULES.keys()
    assert {flag[2:] for flag in table.OTHER_NAMES.values()} <= own | RULES.keys()
    entries = " ".join([*table.NO_EFFECT.values(), *table.REFUSED.values()]).split()
    assert len(entries) == len(RULES)


def test_the_migration_page_is_current():
    text = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    assert text == page.renewed(text), "run `make docs`"


def test_every_other_flag_is_passed_over_in_one_line_or_refused(capsys, caplog):
    plain = serve("m --seed 3")
    caplog.set_level(logging.INFO, "octavo")
    for rule in RULES.values():
        value = {"nothing": "", "one": "7", "several": "7 8"}[rule.takes]
        accepted = [f"--{rule.name} {each}" for each in rule.harmless]
        accepted += [f"--no-{rule.name}"] * (rule.takes == "nothing")
        if rule.is_refused:
            assert rule.reason in refusal(capsys, f"m --{rule.name} {value}")
        else:
            accepted.append(f"--{rule.name} {value}")
        for words in accepted:
            caplog.clear()
            assert serve(f"m {words} --seed 3") == plain
            (line,) = caplog.messages
            assert line.startswith(f"{words.split()[0]} changes nothing: ")


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("--model m -tp 2 -q fp8", "m --tensor-parallel-size 2 --quantization fp8"),
        ("-tp=2 --model=m -dp 1 -pp 1 -O3 -O 2 -ep", "m --tensor-parallel-size 2"),
        ("--async-scheduling m --no_enable_prefix_caching", "m --no-enable-prefix-caching"),
        ("m --disable-prefix-caching --no-strict-fields", "m --no-enable-prefix-caching"),
        ("m --strict-fields --no-strict-fields --disable-log-requests", "m"),
        ("m --max-model-len -1", "m --max-model-len auto"),
        ("m --device-memory-utilization 0.5", "m --gpu-memory-utilization 0.5"),
        ("m -cc.cudagraph_mode=PIECEWISE --limit-mm-per-prompt.image 0", "m"),
        ("m --cudagraph-capture-sizes 1 2 4 --seed -5", "m --seed=-5"),
        (
            """m --hf_overrides.a_b.c 4 --hf-overrides '{"d": 1}' --hf-overrides.a_b.e=x.y
               --hf-overrides.list+ a,2 --hf-overrides.list+=c""",
            """m --hf-overrides '{"d": 1, "a_b": {"c": 4, "e": "x.y"}, "list": ["a", 2, "c"]}'""",
        ),
    ],
)
def test_other_spellings_mean_the_same(line, plain):
    assert serve(line) == serve(plain)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --max-modle-len 5", "no flag --max-modle-len (did you mean --max-model-len?)"),
        ("m --async-schedulin", "did you mean --async-scheduling?"),
        ("m --api-keys=secret", "did you mean --api-key?); see"),
        ("m --zzz", "there is no flag --zzz;"),
        ("m --kv-transfer-config.kv_role both", "--kv-transfer-config is not supported"),
        ("m -pp 2", "--pipeline-parallel-size is not supported with any value but 1"),
        ("m --distributed-executor-backend ray", "any value but mp or uni"),
        ("m --seed.a 1", "--seed is no JSON object"),
        ("m --attention-backend --seed 1", "--attention-backend needs a value"),
        ("m --api-key -secret", "error: --api-key needs a value; one that begins with a dash"),
        ("m '--api-key secret'", "error: --api-key and what follows it came as one word"),
        ("m --async-scheduling=1", "takes no value"),
        ("m --model n", "unrecognized arguments: m"),
        ("m --config absent.yaml", "cannot read absent.yaml: No such file"),
    ],
)
def test_a_refusal_says_why(capsys, line, words):
    message = refusal(capsys, line)
    assert words in message and "secret" not in message


def test_a_prompt_may_begin_like_a_short_flag():
    prompts = ["-O3 is a flag", "-n=5 means", "--seed of a tree"]
    assert _parse(["generate", "m", *prompts, '-cc={"a": 1}']).prompts == prompts


def test_a_flag_of_another_command(capsys):
    assert "`octavo serve` takes it" in refusal(capsys, "m a --port 1", "generate")


@pytest.mark.parametrize(
    "text",
    [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n"), "\n" + CONFIG.replace("\n", "\n\n").strip()],
    ids=["clean", "BOM and CRLF", "blank lines"],
)
def test_a_config_file_is_its_flags(config, text):
    assert serve(config(text)) == serve(FLAGS)


def test_the_command_line_wins_over_the_file(config):
    file = config(CONFIG + "pipeline-parallel-size: 2\n")
    mine = (
        "-pp 1 --enable-prefix-caching --no-enforce-eager --api-key k --hf-overrides.rope_theta 5"
    )
    for line in (f"other {mine} {file}", f"{file} {mine} --model other", f"{file} other {mine}"):
        engine, server = serve(line)
        assert (engine.model, server.api_keys) == ("other", ["k"])
        assert engine.enable_prefix_caching and not engine.enforce_eager
        assert engine.hf_overrides["rope_theta"] == 5 and "rope_scaling" in engine.hf_overrides
        assert engine.max_model_len == 10240


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nmax-modle-len: 5", "c.yaml, line 2: there is no flag --max-modle-len (did you"),
        ("max-modle-len:", "line 1: there is no flag --max-modle-len"),
        ("api-key: #abc", "line 1: api-key is empty"),
        ("api-key: []", "line 1: api-key is empty"),
        ("api-key: [a, --trust-remote-code]", "an item of api-key looks like a flag"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("enforce-eager: maybe", "enforce-eager must be true or false"),
        ("a: [1\nb: 2", "c.yaml, line 2: "),
        ("- seed", "must have lines such as"),
        ("config: other.yaml", "cannot name another"),
        ("enable-lora: true", "no LoRA adapters"),
        ("seed: x", "--seed"),
        ("hf-overrides: &a {b: *a}", "c.yaml"),
        ("hf-overrides: {a: !!python/name:os.system ''}", "line 1: could not determine"),
    ],
)
def test_a_bad_config_file_is_named(capsys, config, text, words):
    assert words in refusal(capsys, f"m {config(text)}")


def test_a_config_file_that_is_not_utf8(capsys, config):
    assert "c.yaml is not UTF-8" in refusal(capsys, f"m {config('seed: 1', 'utf-16')}")


def test_a_recipes_command_line_runs(tiny_model, config):
    file = config(f"model: {tiny_model}\nasync-scheduling: true\nmax-model-len: auto\ndevice: cpu")
    flags = f"{file} -tp 1 -q fp8_per_tensor --num-gpu-blocks-override 4 --max-tokens 2"
    status, _, err = run_python("-m", "octavo", "generate", "a", *flags.split())
    assert status == 0, err
    assert "octavo: --async-scheduling changes nothing: two steps" in err
    assert "max_model_len: 64 of the model's 256" in err and "a scale for each row" in err


def test_keywords_follow_the_table(tiny_model, caplog):
    caplog.set_level(logging.INFO, "octavo")
    harmless = {"pipeline_parallel_size": 1, "cpu_offload_gb": 0.0, "enable_lora": False}
    harmless |= {"compilation_config": {"mode": 3}, "disable_log_stats": False}
    load(tiny_model, speculative_config=None, additional_config={}, **harmless)
    assert [line.split()[0] for line in caplog.messages if "changes nothing" in line] == [*harmless]
    with one_line_error(TypeError, "enable_lora", "no LoRA"):
        load(tiny_model, enable_lora=True)
    with one_line_error(TypeError, "port", "octavo serve"):
        load(tiny_model, port=8000)

"""Runs the main job from an installed Octavo. Usage: check_installed.py {cuda,cpu-only}"""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import octavo
from octavo import LLM, SamplingParams, _core

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


def octavo_command(*arguments):
    command = [Path(sys.prefix, "bin", "octavo"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr, sep="")
    done.check_returncode()
    return done


def main(build):
    assert Path(octavo.__file__).is_relative_to(sys.prefix), octavo.__file__
    assert octavo.__version__ == importlib.metadata.version("octavo")
    assert importlib.util.find_spec("torch") is None
    assert _core.built_with_cuda() == (build == "cuda")

    generated = octavo_command("generate", MODEL, PROMPT, "--max-tokens", "8", "--temperature", "0")
    assert "Paris" in generated.stdout
    assert ("this build has no CUDA" in generated.stderr) == (build == "cpu-only")
    assert "TFLOP/s" in octavo_command("bench", "attention", "--only", "decode-1x4k").stdout

    llm = LLM(model=MODEL, kv_cache_dtype="fp8", max_num_batched_tokens=512)
    (answer,) = llm.generate([PROMPT], SamplingParams(temperature=0))
    assert "Paris" in answer.outputs[0].text


if __name__ == "__main__":
    main(*sys.argv[1:])

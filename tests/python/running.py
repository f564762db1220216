"""Running Octavo in this process and in others, and checking how it fails."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import octavo

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def load(model, **options):
    return octavo.LLM(model, **{"device": "cpu", "num_gpu_blocks_override": 128} | options)


def complete(llm, prompt, **params):
    """One prompt's first completion."""
    (output,) = llm.generate(prompt, octavo.SamplingParams(**params), use_tqdm=False)
    return output.outputs[0]


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def wait_until_idle(llm):
    """Aborts take effect a step later. Checks that every page has then come back."""
    engine, deadline = llm._model.engine, time.monotonic() + 60
    while (stats := engine.stats()).running or stats.waiting or stats.held_pages:
        assert time.monotonic() < deadline, "the engine still holds requests or pages"
        time.sleep(0.01)
    assert stats.free_pages + stats.cached_pages == engine.info().num_pages
    assert stats.free_host_pages + stats.cached_host_pages == engine.info().num_host_pages


@contextlib.contextmanager
def one_line_error(kind, *words):
    with pytest.raises(kind) as raised:
        yield
    message = str(raised.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


def start_python(*arguments, output=subprocess.PIPE, **environment):
    """The child imports this same Octavo, and never reaches the real hub."""
    package_root = str(Path(octavo.__file__).parents[1])
    search_path = os.pathsep.join(filter(None, [package_root, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1"} | environment,
        stdout=output,
        stderr=output,
    )


def finish(process):
    """The status, stdout and stderr. Line ends are left as they are."""
    with process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, out.decode(errors="replace"), err.decode(errors="replace")


def run_python(*arguments, **environment):
    return finish(start_python(*arguments, **environment))

"""Hub names, against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from checkpoints import edit_json
from running import run_python

COMMIT = "0123456789" * 4


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as owner/tiny at main and v1, and as the gated owner/gated."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
        if "/resolve/" in self.path:
            self.server.downloads.append(self.path.rpartition("/")[2])

    def do_HEAD(self):
        if self.server.refusals:
            return self.answer(self.server.refusals.pop(), b"", {"Retry-After": "0"})
        match urlsplit(self.path).path.split("/")[1:]:
            case ["api", "models", "owner", "tiny", "revision", revision] if revision != "v1":
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            case ["api", "models", "owner", "tiny" | "gated", *_]:
                files = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
                info = {"id": "owner/tiny", "sha": COMMIT, "siblings": files}
                return self.answer(200, json.dumps(info).encode(), {})
            case ["owner", "tiny", "resolve", _, file]:
                body = (self.server.folder / file).read_bytes()
                tag = hashlib.sha256(body).hexdigest()
                return self.answer(200, body, {"ETag": f'"{tag}"', "X-Repo-Commit": COMMIT})
            case ["owner", "gated", *_]:
                return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(model_copy):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads, server.refusals = model_copy, [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(hub, tmp_path):
    def generate(model, *flags, offline="0"):
        return run_python(
            *("-m", "octavo", "generate", model, "the", "--max-tokens=8", "--device=cpu", *flags),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE=offline,
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
        )

    return generate


@pytest.mark.parametrize("flags", [[], ["--revision=v1"]])
def test_only_needed_files_are_downloaded_and_then_work_offline(hub, generate, flags):
    needed = sorted(path.name for path in hub.folder.iterdir())
    for spare in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (hub.folder / spare).write_text(spare)
    status, text, err = generate("owner/tiny", *flags)
    assert status == 0, err
    assert generate("owner/tiny", *flags)[:2] == (0, text)
    assert sorted(hub.downloads) == needed

    assert generate("owner/tiny", *flags, offline="1")[:2] == (0, text)
    hub.shutdown()
    hub.server_close()
    assert generate("owner/tiny", *flags)[:2] == (0, text)


def test_a_refusal_comes_before_the_weights(hub, generate):
    edit_json(hub.folder / "config.json", architectures=["MambaForCausalLM"])
    status, _, err = generate("owner/tiny")
    assert (status, hub.downloads) == (1, ["config.json"])
    assert "MambaForCausalLM" in err


@pytest.mark.parametrize(
    ("arguments", "offline", "words"),
    [
        (["owner/absent"], "0", "neither a folder nor a model on the hub"),
        (["owner/gated"], "0", "HF_TOKEN"),
        (["owner/tiny", "--revision=v2"], "0", "no revision 'v2'"),
        (["owner/tiny"], "1", "could not be downloaded"),
    ],
)
def test_hub_errors(generate, arguments, offline, words):
    status, _, err = generate(*arguments, offline=offline)
    assert status == 1
    (line,) = err.splitlines()
    assert words in line


@pytest.mark.parametrize("status", [429, 503])
def test_a_first_start_waits_for_a_busy_hub(hub, generate, status):
    hub.refusals += [status, status]
    result, _, err = generate("owner/tiny")
    assert (result, hub.refusals) == (0, []), err


def test_a_download_folder_is_the_cache_online_and_offline(generate, tmp_path):
    flags = ("--download-dir", tmp_path / "mine", "--tokenizer-revision", "v1")
    for offline in "01":
        status, _, err = generate("owner/tiny", *flags, offline=offline)
        assert status == 0, err
    assert list((tmp_path / "mine").rglob("model.safetensors"))
    assert not list((tmp_path / "cache").rglob("*.*"))
    assert "no revision 'v2'" in generate("owner/tiny", "--tokenizer-revision", "v2")[2]

"""Batch files, and `octavo run-batch` in another process."""

import json

from running import finish, start_python
from serving import COMPLETIONS


def request(custom_id, url=COMPLETIONS, **body):
    body = {"prompt": "the cat", "max_tokens": 6} | body if url == COMPLETIONS else body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def encoded(line):
    return line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode()


def answer(body):
    """A response's body, without what differs from run to run."""
    if isinstance(body, list):
        return [answer(each) for each in body]
    if not isinstance(body, dict):
        return body
    varying = ("id", "created", "created_at", "usage")
    return {key: answer(value) for key, value in body.items() if key not in varying}


class Batch:
    def __init__(self, model, folder):
        self.model = model
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_bytes(b"".join(encoded(line) + b"\n" for line in lines))

    def start(self, *flags, program=("-m", "octavo")):
        files = ("-i", self.input, "-o", self.output, "--served-model-name", "tiny")
        engine = ("--device", "cpu", "--num-gpu-blocks-override", 128)
        arguments = (*program, "run-batch", self.model, *files, *engine, *flags)
        return start_python(*arguments, OMP_NUM_THREADS="1", VLLM_API_KEY="for the server alone")

    def run(self, *flags, status=0, **options):
        """Returns its stderr."""
        ended, out, err = finish(self.start(*flags, **options))
        assert (ended, out) == (status, "") and "Traceback" not in err, err
        return err

    def results(self):
        text = self.output.read_text("utf-8")
        assert text.endswith("\n") or not text
        return [json.loads(line) for line in text.splitlines()]

    def answers(self):
        return [(each["custom_id"], answer(each["response"]["body"])) for each in self.results()]

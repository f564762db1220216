"""`octavo`, with faults that a test switches on by making a file in the folder given first.

`fail` closes the engine under the server.
`tokenising` appears when a long text reaches the tokenizer, which then waits for `go-on`.
"""

import dataclasses
import sys
import time
from pathlib import Path

from octavo._cli import main, serve
from octavo._model import load_model

SWITCHES = Path(sys.argv[1])


class FaultyEngine:
    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def poll(self, timeout):
        if (SWITCHES / "fail").exists():
            self._engine.close()
        return self._engine.poll(timeout)


def load_faulty_model(options):
    model = load_model(options)
    encode = model.tokenizer.encode

    def encode_slowly(texts, **options):
        if len(texts[0]) > 100_000:
            (SWITCHES / "tokenising").touch()
            while not (SWITCHES / "go-on").exists():
                time.sleep(0.01)
        return encode(texts, **options)

    model.tokenizer.encode = encode_slowly
    return dataclasses.replace(model, engine=FaultyEngine(model.engine))


serve.load_model = load_faulty_model
sys.exit(main(sys.argv[2:]))

"""`octavo`, with faults that a test switches on by making a file in the folder given first.

`fail` closes the engine under the server.
`bug` makes the tokenizer raise a ValueError.
`hold` keeps the engine's events back while it exists.
`tokenising-*` appears when a long text reaches the tokenizer, `compiling-*` when a grammar is to
be compiled, and `scoring-*` when many log-probabilities are to be written out. That work then
waits for `go-on`. `scored` has a line for each such list that was written out to its end.
"""

import dataclasses
import sys
import threading
import time
from pathlib import Path

from octavo._cli import main, run_batch, serve
from octavo._model import load_model
from octavo._server import answering
from octavo._server.protocol import logprobs

SWITCHES = Path(sys.argv[1])


def stall(name):
    (SWITCHES / f"{name}-{threading.get_ident()}").touch()
    while not (SWITCHES / "go-on").exists():
        time.sleep(0.01)


class FaultyEngine:
    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def poll(self, timeout):
        if (SWITCHES / "fail").exists():
            self._engine.close()
        while (SWITCHES / "hold").exists():
            time.sleep(0.01)
        return self._engine.poll(timeout)


def load_faulty_model(options):
    model = load_model(options)
    encode = model.tokenizer.encode

    def encode_slowly(texts, **options):
        if (SWITCHES / "bug").exists():
            raise ValueError("a bug")
        if any(len(text) > 100_000 for text in texts):
            stall("tokenising")
        return encode(texts, **options)

    model.tokenizer.encode = encode_slowly
    return dataclasses.replace(model, engine=FaultyEngine(model.engine))


def score_slowly(names, token_ids, *rest, score=logprobs.chat_logprobs):
    if len(token_ids) <= 300:
        return score(names, token_ids, *rest)
    stall("scoring")
    scores = score(names, token_ids, *rest)
    with (SWITCHES / "scored").open("a") as file:
        print(len(token_ids), file=file)
    return scores


def compile_slowly(grammar, compile_grammar=answering.compile_grammar):
    stall("compiling")
    compile_grammar(grammar)


logprobs.chat_logprobs = score_slowly
answering.compile_grammar = compile_slowly
serve.load_model = run_batch.load_model = load_faulty_model
sys.exit(main(sys.argv[2:]))

"""Times streams that follow a grammar against streams that follow none, prefill included.

Random weights would never close a string, so the constrained streams get a bias towards the
closing quote. Every grammar asks for more text than is generated, so no stream ends early.
"""

import argparse
import math
import random
import statistics
import time

from octavo import SamplingParams, StructuredOutputsParams
from octavo._cli.flags import add_engine_flags, count, engine_options
from octavo._model import load_model
from octavo._requests.batch import make_batch, run_batch
from octavo._requests.prompts import Prompt
from octavo._requests.request import RequestMaker

TOKENS_A_STRING = 8


def records(**properties):
    record = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return StructuredOutputsParams(json={"type": "array", "items": record, "minItems": 200})


GRAMMARS = {
    "none": None,
    "records": records(
        name={"type": "string"},
        age={"type": "integer", "minimum": 0, "maximum": 120},
        role={"enum": ["admin", "editor", "guest"]},
        active={"type": "boolean"},
        tags={"type": "array", "items": {"type": "string"}, "maxItems": 3},
    ),
    "formats": records(
        title={"type": "string", "maxLength": 60},
        email={"type": "string", "format": "email"},
        created={"type": "string", "format": "date-time"},
        slug={"type": "string", "pattern": "^[a-z0-9-]{3,40}$"},
    ),
    "regex": StructuredOutputsParams(regex=r"([A-Z][a-z]+( [a-z]+){3,12}\. ){500}"),
}


def sampling(model, grammar, output_len):
    if grammar is None:
        return SamplingParams(max_tokens=output_len, ignore_eos=True)
    ((quote,),) = model.tokenizer.encode(['"'], add_special_tokens=False)
    bias = {quote: math.log(model.vocab_size / TOKENS_A_STRING)}
    return SamplingParams(max_tokens=output_len, structured_outputs=grammar, logit_bias=bias)


def measure(model, maker, params, streams, input_len):
    """Output tokens a second, steps, and one of the answers."""
    vocabulary = range(model.vocab_size)
    prompts = [Prompt(None, random.choices(vocabulary, k=input_len)) for _ in range(streams)]
    requests = make_batch(maker, prompts, [params] * streams)
    steps, start = model.engine.stats().steps, time.perf_counter()
    run_batch(model.engine, requests, lambda _: None)
    seconds = time.perf_counter() - start
    outputs = [request.output().outputs[0] for request in requests]
    for output in outputs:
        assert len(output.token_ids) == params.max_tokens, output.stop_reason or output.text
    speed = streams * params.max_tokens / seconds
    return speed, model.engine.stats().steps - steps, outputs[0].text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--streams", type=count, default=64)
    parser.add_argument("--input-len", type=count, default=32)
    parser.add_argument("--output-len", type=count, default=128)
    parser.add_argument("--rounds", type=count, default=3, help="the median is reported")
    args = parser.parse_args()

    random.seed(0)
    model = load_model(engine_options(args))
    maker = RequestMaker(model, seed=0)

    def run(grammar, output_len):
        params = sampling(model, grammar, output_len)
        return measure(model, maker, params, args.streams, args.input_len)

    for grammar in GRAMMARS.values():
        run(grammar, output_len=4)
    rounds = [
        {name: run(grammar, args.output_len) for name, grammar in GRAMMARS.items()}
        for _ in range(args.rounds)
    ]
    model.engine.close()

    medians = {name: statistics.median(each[name][0] for each in rounds) for name in GRAMMARS}
    print("grammar   tokens/s  of none  steps  an answer begins")
    for name, speed in medians.items():
        _, steps, text = rounds[-1][name]
        share, start = speed / medians["none"], " ".join(text.split())[:50]
        print(f"{name:8} {speed:9,.0f} {share:8.1%} {steps:6}  {start!a}")


if __name__ == "__main__":
    main()

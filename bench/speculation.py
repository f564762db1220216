"""What speculation costs and gains: each figure is with `--speculative-config` over without it.

Takes the engine's flags. The two engines take turns, so the device must hold the weights twice.

  step     the time of one stream's step with every draft, which random weights can show
  useless  throughput with the tuner on, where random weights make drafts wrong
  chat     one stream's speed on ordinary questions, with trained weights
  edit     the same on tasks that change a given text a little

In a large vocabulary, ngram finds no match in random text, and proposes nothing. To make it propose
wrong drafts, give useless a vocab_size of 256 in --hf-overrides, and a prompt_lookup_min of 1.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from octavo import LLM, SamplingParams
from octavo._cli.flags import add_engine_flags, count, engine_options, non_negative
from octavo._core import engine as native
from octavo._options import EngineOptions

QUESTIONS = [
    "Why is the sky blue? Explain it to a child.",
    "Give me some tips for sleeping better.",
    "Write a Python function that checks whether a number is prime, and explain it.",
    "What should I see on a weekend in Rome?",
]
EDITS = [
    "Repeat this letter word for word, but change Tuesday to Friday.\n\n"
    "Dear Ms Alvarez, thank you for your order of twelve oak chairs and one long table. Our "
    "workshop has finished the chairs, and the table needs a last coat of oil, which takes two "
    "days to dry. We can deliver everything on Tuesday between nine and noon. Please make sure "
    "that the side gate is open, since the table will not pass through the front door. If Tuesday "
    "does not suit you, call us and we will find another day. Kind regards, Tomas Lind",
    "Rename the variable total to count in this code. Reply with the code alone.\n\n"
    'def count_words(path, minimum_length=3):\n    """Counts the long words in a text file."""\n'
    '    total = 0\n    with open(path, encoding="utf-8") as file:\n        for line in file:\n'
    '            for word in line.split():\n                word = word.strip(".,;:!?")\n'
    "                if len(word) >= minimum_length:\n                    total += 1\n"
    '    print(f"{path} has {total} long words")\n    return total',
]


def stats(llm: LLM) -> native.Stats:
    return llm._model.engine.stats()


class Pair:
    """An engine without speculation, and one with it."""

    def __init__(self, options: EngineOptions, streams: int, tokens: int, **changes: bool) -> None:
        config = {**(options.speculative_config or {}), **changes}
        pages = options.num_gpu_blocks_override or streams * (tokens // options.block_size + 4)
        options = replace(
            options,
            max_model_len=tokens,
            max_num_seqs=streams,
            num_gpu_blocks_override=pages,
            enable_prefix_caching=False,
        )
        off = replace(
            options, speculative_config=None, spec_method=None, spec_model=None, spec_tokens=None
        )
        self.plain = LLM.from_engine_args(off)
        self.drafting = LLM.from_engine_args(replace(options, speculative_config=config))

    def in_turns(self, measure: Callable[[LLM, int], float], turns: int) -> list[list[float]]:
        """The plain engine's figures, and the other's."""
        figures = [
            [measure(llm, turn) for llm in (self.plain, self.drafting)] for turn in range(turns)
        ]
        return [list(each) for each in zip(*figures, strict=True)]

    def acceptance(self) -> str:
        now = stats(self.drafting)
        return (
            f"{sum(now.accepted_drafts):,} of {now.drafts:,} drafts accepted in {now.steps:,} steps"
        )


def random_prompt(llm: LLM, length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(llm._model.vocab_size), k=length)


def measure_step(options: EngineOptions, args: argparse.Namespace) -> None:
    def seconds_a_step(llm: LLM, turn: int) -> float:
        engine, prompt = llm._model.engine, random_prompt(llm, args.context, turn)
        engine.add([native.Request(id=turn, prompt=prompt, seed=turn, max_tokens=args.tokens)])
        marks, has_ended = [], False
        while not has_ended:
            has_ended = engine.poll(math.inf)[-1].finish_reason is not None
            marks.append((time.perf_counter(), engine.stats().steps))
        # The first steps have no drafts yet, and the last have no room for them.
        (start, first), (end, last) = marks[len(marks) // 8], marks[-1 - len(marks) // 8]
        return (end - start) / (last - first)

    pair = Pair(options, 1, args.context + args.tokens, adaptive=False)
    plain, drafting = map(statistics.median, pair.in_turns(seconds_a_step, args.repeats))
    print(
        f"step at {args.context:,} tokens: {1e3 * drafting:.3f} ms with drafts, "
        f"{1e3 * plain:.3f} without; ratio {drafting / plain:.3f}"
    )


def measure_useless(options: EngineOptions, args: argparse.Namespace) -> None:
    # Random weights repeat themselves if they are greedy, which a lookup would find. If they are
    # not, the noise decides, and a drafting model has the same noise.
    looks_up = (config := options.speculation()) is not None and config.method == "ngram"
    params = SamplingParams(temperature=int(looks_up), max_tokens=args.tokens, ignore_eos=True)

    def speed(llm: LLM, turn: int) -> float:
        prompts = [random_prompt(llm, args.tokens, turn * streams + i) for i in range(streams)]
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return streams * args.tokens / (time.perf_counter() - start)

    pair = Pair(options, max(args.streams), 2 * args.tokens)
    for streams in args.streams:
        plain, drafting = map(statistics.median, pair.in_turns(speed, args.repeats))
        print(
            f"{streams} streams: {drafting:,.1f} tokens/s with speculation, {plain:,.1f} without; "
            f"ratio {drafting / plain:.3f} ({pair.acceptance()} so far)"
        )


def measure_texts(options: EngineOptions, args: argparse.Namespace, texts: Sequence[str]) -> None:
    answers: dict[int, list[Sequence[int]]] = {}

    def seconds(llm: LLM, turn: int) -> float:
        params = SamplingParams(temperature=args.temperature, seed=turn, max_tokens=args.tokens)
        start = time.perf_counter()
        (output,) = llm.chat([{"role": "user", "content": texts[turn]}], params, use_tqdm=False)
        answers.setdefault(turn, []).append(output.outputs[0].token_ids)
        return time.perf_counter() - start

    pair = Pair(options, 1, 1024 + args.tokens)
    times = pair.in_turns(seconds, len(texts))
    plain, drafting = (
        sum(len(each[side]) for each in answers.values()) / sum(times[side]) for side in (0, 1)
    )
    equal = sum(one == other for one, other in answers.values())
    print(
        f"temperature {args.temperature:g}, prompts included: "
        f"{drafting:.2f} tokens/s with speculation, {plain:.2f} without; "
        f"ratio {drafting / plain:.2f} ({pair.acceptance()}; {equal} of {len(texts)} answers equal)"
    )


MEASURES: dict[str, Callable[[EngineOptions, argparse.Namespace], None]] = {
    "step": measure_step,
    "useless": measure_useless,
    "chat": lambda options, args: measure_texts(options, args, QUESTIONS),
    "edit": lambda options, args: measure_texts(options, args, EDITS),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("measure", choices=MEASURES)
    add("--tokens", type=count, default=200, help="in an answer, and in a prompt of useless")
    add("--context", type=count, default=4096, help="for step")
    add("--streams", type=count, nargs="+", default=[1, 256], help="for useless")
    add("--repeats", type=count, default=5, help="for those two")
    add("--temperature", type=non_negative, default=0, help="for chat and edit")
    add_engine_flags(parser)
    args = parser.parse_args()
    options = engine_options(args, skip_tokenizer_init=args.measure in ("step", "useless"))
    if options.speculation() is None:
        parser.error("give --speculative-config or --spec-method")
    MEASURES[args.measure](options, args)


if __name__ == "__main__":
    main()

"""The flags that choose a workload and its shape."""

import argparse
import dataclasses
import random
from collections.abc import Iterator
from pathlib import Path

from octavo._cli.flags import count, non_negative, positive
from octavo._text.tokenizer import Tokenizer
from octavo.bench._load import workloads
from octavo.bench._load.agents import AgentShape, conversations
from octavo.bench._load.workloads import Ask, Shape

_COUNTS = {
    "input_len": "tokens in a prompt",
    "output_len": "tokens to generate",
    "prefix_len": "tokens with which every prompt begins",
    "long_input_len": "disturbed: tokens in a long prompt",
    "long_every": "disturbed: every Nth request is a long prompt",
    "turns": "agents: requests in a conversation",
    "final_input_len": "agents: tokens in the last turn's prompt",
}
_USUAL = ("input_len", "output_len", "prefix_len")
_ALLOWED = {
    "sharegpt": ("output_len",),
    "disturbed": (*_USUAL, "long_input_len", "long_every"),
    "agents": (*_USUAL, "turns", "final_input_len", "pause"),
}
_PROMPTS, _CONVERSATIONS = 100, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--workload", choices=(*workloads.SHAPES, "sharegpt", "agents"), default="random")
    add("--dataset-path", type=Path, metavar="FILE", help="sharegpt: the conversations")
    for name, meaning in _COUNTS.items():
        add(f"--{name.replace('_', '-')}", type=count, metavar="N", help=meaning)
    add("--pause", type=non_negative, metavar="S", help="agents: mean seconds between turns")
    add(
        "--num-prompts",
        type=count,
        metavar="N",
        help=f"a level (default: {_PROMPTS}; agents: {_CONVERSATIONS} conversations)",
    )
    add("--seconds", type=positive, metavar="S", help="instead, S times its rate at each level")
    add("--seed", type=int, default=0, metavar="N", help="of prompts and arrivals (default: 0)")


def shape_of(args: argparse.Namespace) -> Shape | AgentShape | None:
    """None for ShareGPT, where the file decides."""
    values = {name: getattr(args, name) for name in (*_COUNTS, "pause")}
    given = {name: value for name, value in values.items() if value is not None}
    for name in given:
        if name not in _ALLOWED.get(args.workload, _USUAL):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} does not apply to --workload {args.workload}; leave it out")
    if (args.workload == "sharegpt") != (args.dataset_path is not None):
        raise ValueError("--workload sharegpt and --dataset-path go together; give both or neither")
    if args.workload == "sharegpt":
        return None
    shape = (
        AgentShape(**given)
        if args.workload == "agents"
        else dataclasses.replace(workloads.SHAPES[args.workload], **given)
    )
    if shape.prefix_len > shape.input_len:
        raise ValueError(f"--prefix-len is {shape.prefix_len}, more than --input-len; lower it")
    return shape


def asks_of(
    args: argparse.Namespace, shape: Shape | AgentShape | None, tokenizer: Tokenizer
) -> Iterator[Ask]:
    generator = random.Random(args.seed)
    if shape is None:
        return workloads.sharegpt(args.dataset_path, args.output_len, tokenizer, generator)
    if isinstance(shape, AgentShape):
        return conversations(shape, tokenizer, generator)
    return workloads.synthetic(shape, tokenizer, generator)


def asks_at(args: argparse.Namespace, rate: float) -> int:
    """How many a level at that rate sends."""
    if args.seconds:
        return max(round(rate * float(args.seconds)), 1)
    return args.num_prompts or (_CONVERSATIONS if args.workload == "agents" else _PROMPTS)

"""The agents workload: long conversations that pause, and send everything again at each turn."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from octavo._text.tokenizer import Tokenizer
from octavo.bench._load.workloads import Ask, FollowUp, made_up_text

TOKENS_IN_FOR_ONE_OUT = 131


@dataclass
class AgentShape:
    """By default, a coding agent's in traces that vLLM published, but for the pause.

    Lengths are in tokens, before any special tokens or chat template.
    """

    turns: int = 33
    input_len: int = 12_000
    """The first turn's prompt."""
    final_input_len: int = 80_000
    """The last turn's. Those between grow evenly."""
    output_len: int = 0
    """Of each answer. 0 keeps the traces' ratio to the mean prompt."""
    prefix_len: int = 0
    """Of `input_len`, how many begin every conversation alike."""
    pause: float = 1.0
    """The mean seconds from an answer to the next turn."""

    def __post_init__(self) -> None:
        mean_prompt = (self.input_len + self.final_input_len) / 2
        self.output_len = self.output_len or max(round(mean_prompt / TOKENS_IN_FOR_ONE_OUT), 1)
        if self.turns < 2:
            raise ValueError(f"--turns is {self.turns}, but a conversation needs at least 2")
        if math.isinf(self.pause):
            raise ValueError("--pause must be finite")
        least = self.input_len + (self.turns - 1) * (self.output_len + 1)
        if self.final_input_len < least:
            raise ValueError(
                f"--final-input-len is {self.final_input_len}, but {self.turns} --turns with "
                f"answers of {self.output_len} tokens take --input-len {self.input_len} to {least} "
                "or more; raise it, or lower another"
            )

    def new_tokens(self) -> list[int]:
        """What each later turn adds after the last answer."""
        growth, steps = self.final_input_len - self.input_len, self.turns - 1
        grown = (growth * turn // steps for turn in range(self.turns))
        return [after - before - self.output_len for before, after in itertools.pairwise(grown)]


def conversations(
    shape: AgentShape, tokenizer: Tokenizer, generator: random.Random
) -> Iterator[Ask]:
    """Without end. Each pause is drawn evenly from 0 to twice the mean."""

    def text(tokens: int) -> str:
        return made_up_text(tokens, tokenizer, generator)

    prefix = text(shape.prefix_len)
    while True:
        opening = prefix + text(shape.input_len - shape.prefix_len)
        follow_ups = tuple(
            FollowUp(generator.uniform(0, 2 * shape.pause), text(tokens))
            for tokens in shape.new_tokens()
        )
        yield Ask(opening, shape.output_len, follow_ups=follow_ups)

"""Whether a model finds facts that are planted in a long text."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from octavo._quality.settings import REFERENCE, Settings
from octavo._quality.text import Encoder

# One fact for each, at its share of the way through the text.
_DEPTHS = {"amber": 0.0, "violet": 0.25, "silver": 0.5, "crimson": 0.75, "olive": 1.0}
_FACT = "\n\nRemember this: the code of the {} door is {}.\n\n"
_QUESTION = "\n\nAs was said above, the code of the {} door is"


@dataclass(frozen=True)
class Retrieval:
    depth: float
    found: bool
    """Greedy decoding would give the whole code."""
    probability: float
    """Of the whole code."""


class Haystack:
    """A text of at most `length` tokens with the facts in it, followed by a question about each."""

    def __init__(self, encoder: Encoder, window: list[int], length: int) -> None:
        codes = random.Random(0).sample(range(10_000, 100_000), len(_DEPTHS))
        facts: list[list[int]] = []
        quiz: list[int] = []
        self._answers = []
        for door, code in zip(_DEPTHS, codes, strict=True):
            facts.append(encoder.encode(_FACT.format(door, code)))
            question = _QUESTION.format(door)
            begin = len(quiz) + len(encoder.encode(question))
            quiz += encoder.encode(f"{question} {code}")
            self._answers.append(slice(begin, len(quiz)))

        room = length - len(encoder.start) - len(quiz) - sum(map(len, facts))
        self.fits = room > 0
        body = window[len(encoder.start) :][: max(0, room)]
        places = [round(depth * len(body)) for depth in _DEPTHS.values()]
        for place, fact in reversed(list(zip(places, facts, strict=True))):
            body[place:place] = fact
        self.tokens = encoder.start + body + quiz
        self._quiz = quiz

    def search(
        self, settings: Settings, on_run: Callable[[], object]
    ) -> dict[str, list[Retrieval]]:
        results = {}
        for name, setting in {REFERENCE: settings.reference, **settings.trials}.items():
            trace = setting.run(self.tokens[:-1])
            quiz = setting.probe.compare(trace, trace, self._quiz)
            results[name] = [
                Retrieval(
                    depth,
                    found=all(token.predicts for token in quiz[answer]),
                    probability=math.exp(sum(token.logprob for token in quiz[answer])),
                )
                for depth, answer in zip(_DEPTHS.values(), self._answers, strict=True)
            ]
            on_run()
        return results

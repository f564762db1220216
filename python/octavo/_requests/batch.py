"""Running a list of requests to the end, on the calling thread."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo._checks import BadInput
from octavo._core import engine as native
from octavo._core.grammar import Grammar
from octavo._metrics.engine import EngineMetrics
from octavo._requests.dispatch import Dispatcher
from octavo._requests.prompts import Prompt
from octavo._requests.request import Checked, Request, RequestMaker
from octavo._requests.token_rules import ThoughtBudget
from octavo._sampling import SamplingParams
from octavo._stall import LOOK_SECONDS, HungStep, StepWatch, never_close
from octavo._text.markup import PLAIN, Markup


class Progress(NamedTuple):
    finished: int
    """Completions so far."""
    tokens: int
    """Generated so far."""


def make_batch(
    maker: RequestMaker,
    prompts: Sequence[Prompt],
    params: Sequence[SamplingParams],
    *,
    streamed: bool = False,
    grammar: Grammar | None = None,
    markup: Markup = PLAIN,
    budget: ThoughtBudget | None = None,
) -> list[Request]:
    """Among several prompts, an error says which one is at fault."""
    requests = []
    checked: dict[int, Checked] = {}
    for index, (prompt, its_params) in enumerate(zip(prompts, params, strict=True)):
        try:
            if (key := id(its_params)) not in checked:
                checked[key] = maker.check(its_params, grammar, budget)
            requests.append(maker.make(prompt, checked[key], streamed=streamed, markup=markup))
        except BadInput as error:
            if len(prompts) > 1:
                error.args = (f"prompt {index}: {error}",)
            raise
    return requests


def run_batch(
    engine: native.Engine,
    requests: Sequence[Request],
    on_step: Callable[[Progress], object],
    step_timeout: float = math.inf,
    metrics: EngineMetrics | None = None,
) -> None:
    """Any exception, Ctrl-C included, aborts what is left. Nobody else may poll `engine`."""
    watch = StepWatch(engine, step_timeout, "step_timeout")
    dispatcher = Dispatcher(engine, metrics)
    total = sum(len(request.completions) for request in requests)
    try:
        dispatcher.add(requests)
        while dispatcher.unfinished:
            events = engine.poll(LOOK_SECONDS)
            watch.check(had_events=bool(events))
            for event in events:
                dispatcher.deliver(event)
            if events:
                on_step(Progress(total - dispatcher.unfinished, dispatcher.tokens))
    except HungStep:
        never_close(engine)
        raise
    finally:
        dispatcher.abort(requests)

"""Running a list of requests to the end, on the calling thread."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo._checks import BadInput
from octavo._core import engine as native
from octavo._core.grammar import Grammar
from octavo._requests.prompts import Prompt
from octavo._requests.request import Checked, Request, RequestMaker
from octavo._requests.token_rules import ThoughtBudget
from octavo._sampling import SamplingParams
from octavo._stall import LOOK_SECONDS, HungStep, StepWatch, never_close
from octavo._text.markup import PLAIN, Markup

_log = logging.getLogger("octavo")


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
) -> None:
    """Any exception, Ctrl-C included, aborts what is left. Nobody else may poll `engine`."""
    watch = StepWatch(engine, step_timeout, "step_timeout")
    running = {id_: c for request in requests for id_, c in request.completions.items()}
    total, tokens = len(running), 0
    try:
        engine.add([each for request in requests for each in request.engine_requests])
        while running:
            events = engine.poll(LOOK_SECONDS)
            watch.check(had_events=bool(events))
            for event in events:
                completion = running.get(event.id)
                if completion is None:  # It was aborted, perhaps by an earlier batch.
                    continue
                completion.advance(event)
                tokens += event.token is not None
                if completion.finish_reason is None:
                    continue
                if event.finish_reason is None:
                    engine.abort([event.id])
                elif event.finish_reason == "error":
                    _log.warning("a completion failed: %s", event.message)
                del running[event.id]
            if events:
                on_step(Progress(total - len(running), tokens))
    except HungStep:
        never_close(engine)
        raise
    finally:
        if running:
            engine.abort(list(running))

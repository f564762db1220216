"""Running a list of requests to the end, on the calling thread."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo._core import engine as native
from octavo._core.grammar import Grammar
from octavo._requests.prompts import Prompt
from octavo._requests.request import Request, RequestMaker
from octavo._sampling import SamplingParams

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
) -> list[Request]:
    """Among several prompts, an error says which one is at fault."""
    requests = []
    for index, (prompt, its_params) in enumerate(zip(prompts, params, strict=True)):
        try:
            requests.append(maker.make(prompt, its_params, streamed=streamed, grammar=grammar))
        except ValueError as error:
            raise ValueError(
                f"prompt {index}: {error}" if len(prompts) > 1 else error.args[0]
            ) from None
    return requests


def run_batch(
    engine: native.Engine, requests: Sequence[Request], on_step: Callable[[Progress], object]
) -> None:
    """Any exception, Ctrl-C included, aborts what is left. Nobody else may poll `engine`."""
    running = {id_: c for request in requests for id_, c in request.completions.items()}
    total, tokens = len(running), 0
    try:
        engine.add([each for request in requests for each in request.engine_requests])
        while running:
            for event in engine.poll(math.inf):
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
            on_step(Progress(total - len(running), tokens))
    finally:
        if running:
            engine.abort(list(running))

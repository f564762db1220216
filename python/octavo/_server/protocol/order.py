"""A generation, ready for the engine. It keeps no hold on the body, which may be huge."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo._core.grammar import Grammar
from octavo._reply.layout import Layout
from octavo._requests.request import Request
from octavo._sampling import SamplingParams
from octavo._server.protocol.cost import Cost
from octavo._server.protocol.generation import Delivery


@dataclass(frozen=True, kw_only=True)
class Order:
    delivery: Delivery
    params: SamplingParams
    requests: list[Request]
    """One for each prompt."""
    cost: Cost
    grammar: Grammar | None
    """It must pass `compile_grammar`, which can be slow, before the requests are submitted."""
    layout: Layout
    unenforced: Sequence[str]
    """What its schemas ask for and its grammar does not hold the answer to, for the log."""

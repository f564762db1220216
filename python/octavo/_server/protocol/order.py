"""What one call to a generating route asks for. It keeps no hold on the body, which may be huge."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo._core.grammar import Grammar
from octavo._reply.layout import Layout
from octavo._requests.request import Request
from octavo._sampling import SamplingParams
from octavo._server.protocol.bodies import StreamOptions
from octavo._server.protocol.cost import Cost


@dataclass(frozen=True, kw_only=True)
class Form:
    """How the answer is delivered, and what it holds besides the generated text."""

    request_id: str | None
    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool
    return_prompt_logprobs: bool
    echo: bool = False
    prompt_only: bool = False
    """max_tokens was 0. The engine draws one token all the same, and the answer leaves it out."""


@dataclass(frozen=True, kw_only=True)
class Order:
    form: Form
    params: SamplingParams
    requests: list[Request]
    """One for each prompt."""
    cost: Cost
    grammar: Grammar | None
    """It must pass `compile_grammar`, which can be slow, before the requests are submitted."""
    layout: Layout = field(default_factory=Layout)
    unenforced: Sequence[str] = ()
    """What its schemas ask for and its grammar does not hold the answer to, for the log."""

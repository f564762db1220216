"""What a request returns."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    """A token's standing in the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One completion of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    """These include the token that stopped the completion, even where `text` does not."""
    cumulative_logprob: float | None
    """None unless `logprobs` was asked for."""
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    """`stop`, `length`, `abort`, or `error` if this completion alone failed."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that was met, or an error's message."""


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    """None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first is None: nothing predicts the first token."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""

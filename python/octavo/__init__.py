"""LLM inference with chunked prefill over a paged FP8 KV cache."""

import importlib
from typing import TYPE_CHECKING, Any

from octavo import _core

if TYPE_CHECKING:
    from octavo import attention
    from octavo._async_llm import AsyncLLM, AsyncLLMEngine
    from octavo._engine_args import AsyncEngineArgs, EngineArgs
    from octavo._llm import LLM
    from octavo._outputs import CompletionOutput, Logprob, RequestOutput
    from octavo._sampling import SamplingParams
    from octavo._structured import StructuredOutputsParams
    from octavo.inputs import PromptType, TextPrompt, TokensPrompt

__version__ = _core.version()

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "attention",
]

# Imported on first use, so that `octavo.attention` does not pay for the tokenizer and the hub.
_MODULE_OF = {
    "LLM": "_llm",
    **dict.fromkeys(("AsyncLLM", "AsyncLLMEngine"), "_async_llm"),
    **dict.fromkeys(("AsyncEngineArgs", "EngineArgs"), "_engine_args"),
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput"), "_outputs"),
    **dict.fromkeys(("PromptType", "TextPrompt", "TokensPrompt"), "inputs"),
    "SamplingParams": "_sampling",
    "StructuredOutputsParams": "_structured",
}

if not TYPE_CHECKING:  # Or type checkers would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "attention":
            return importlib.import_module("octavo.attention")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'octavo' has no attribute {name!r}")
        return getattr(importlib.import_module(f"octavo.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

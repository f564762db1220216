"""What a request asks for."""

from octavo._sampling import RequestOutputKind, SamplingParams
from octavo._structured import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

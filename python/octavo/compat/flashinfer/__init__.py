"""FlashInfer 0.6.18's batch attention: `from octavo.compat import flashinfer`.

The arguments mean what they mean there. docs/compat.md lists those that are refused, and the hints
that Octavo has no use for.
"""

from octavo.compat.flashinfer.attention import BatchAttention
from octavo.compat.flashinfer.cascade import merge_state, merge_states
from octavo.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from octavo.compat.flashinfer.page import (
    append_paged_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from octavo.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)

__all__ = [
    "BatchAttention",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "append_paged_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
    "merge_state",
    "merge_states",
]

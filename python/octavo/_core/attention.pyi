from collections.abc import Callable, Sequence


MAX_REQUESTS: int = 4096

MAX_QUERY_TOKENS: int = 131072

MAX_PAGE_IDS: int = 1048576

MAX_MERGED_STATES: int = 32

class CacheSpec:
    def __init__(self, cuda_index: int | None, dtype: str, page_size: int, num_kv_heads: int, head_dim: int) -> None: ...

    @property
    def cuda_index(self) -> int | None: ...

    def __str__(self) -> str: ...

class KvCache:
    def __init__(self, k: object | None, v: object | None, head_major: bool, k_scale: object | None, v_scale: object | None, dtype: str | None) -> None: ...

    @property
    def spec(self) -> CacheSpec: ...

def merge(states: Sequence[tuple[object, object]], out: object, lse: object | None, choose_stream: Callable) -> None: ...

def append(cache: KvCache, k: object | None, v: object | None, slots: object | None, stream: int) -> None: ...

class Plan:
    """What `Attention.plan` decided, over all KV heads."""

    @property
    def kernels(self) -> str: ...

    @property
    def requests(self) -> int: ...

    @property
    def query_tokens(self) -> int: ...

    @property
    def narrow_tiles(self) -> int:
        """Tiles of few rows: bound by memory."""

    @property
    def wide_tiles(self) -> int:
        """Tiles of many rows: bound by arithmetic."""

    @property
    def splits(self) -> int:
        """Partial results that are merged."""

    @property
    def workers(self) -> int:
        """Threads or thread blocks that have work."""

    def __repr__(self) -> str: ...

class Attention:
    def __init__(self, spec: CacheSpec, num_heads: int, causal: bool, window: int, soft_cap: float, alibi_slopes: Sequence[float], custom_mask: int, allow_splits: bool, fast: bool, reference: bool, max_requests: int, max_query_tokens: int, max_page_ids: int, max_cascade_tokens: int, batch_invariant: bool) -> None: ...

    def plan(self, query_offsets: object | None, kv_lengths: object | None, page_offsets: object | None, page_ids: object | None, shared_pages: int, stream: int) -> Plan: ...

    def plan_ragged(self, query_offsets: object | None, kv_offsets: object | None, kv_lengths: object | None, stream: int) -> Plan: ...

    def plan_on_device(self, query_offsets: object | None, kv_lengths: object | None, page_ids: object | None, page_offsets: object | None, table_rows: object | None, kv_offsets: object | None, common_pages: object | None, num_pages: int | None, query_tokens: int | None, mask_columns: int, stream: int) -> None: ...

    def check(self) -> None: ...

    def run(self, q: object | None, cache: KvCache, out: object, lse: object | None, sinks: object | None, mask: object | None, softmax_scale: float | None, allow_padding: bool, stream: int) -> None: ...

    @property
    def kernels(self) -> str: ...

    @property
    def workspace_bytes(self) -> int: ...

from collections.abc import Callable

MAX_REQUESTS: int
MAX_QUERY_TOKENS: int
MAX_PAGE_IDS: int
MAX_MERGED_STATES: int

class CacheSpec:
    def __init__(
        self, cuda_index: int | None, dtype: str, page_size: int, num_kv_heads: int, head_dim: int
    ) -> None: ...
    @property
    def cuda_index(self) -> int | None: ...

class KvCache:
    def __init__(
        self,
        k: object,
        v: object,
        head_major: bool,
        k_scale: object,
        v_scale: object,
        dtype: str | None,
    ) -> None: ...
    @property
    def spec(self) -> CacheSpec: ...

def merge(
    states: list[tuple[object, object]],
    out: object,
    lse: object,
    choose_stream: Callable[[int | None], int],
) -> None: ...
def append(cache: KvCache, k: object, v: object, slots: object, stream: int) -> None: ...

class Plan:
    @property
    def kernels(self) -> str: ...
    @property
    def requests(self) -> int: ...
    @property
    def query_tokens(self) -> int: ...
    @property
    def narrow_tiles(self) -> int: ...
    @property
    def wide_tiles(self) -> int: ...
    @property
    def splits(self) -> int: ...
    @property
    def workers(self) -> int: ...

class Attention:
    def __init__(
        self,
        spec: CacheSpec,
        num_heads: int,
        causal: bool,
        window: int,
        soft_cap: float,
        alibi_slopes: list[float],
        custom_mask: int,
        allow_splits: bool,
        fast: bool,
        reference: bool,
        max_requests: int,
        max_query_tokens: int,
        max_page_ids: int,
        max_cascade_tokens: int,
    ) -> None: ...
    def plan(
        self,
        query_offsets: object,
        kv_lengths: object,
        page_offsets: object,
        page_ids: object,
        shared_pages: int,
        stream: int,
    ) -> Plan: ...
    def plan_ragged(
        self, query_offsets: object, kv_offsets: object, kv_lengths: object, stream: int
    ) -> Plan: ...
    def run(
        self,
        q: object,
        cache: KvCache,
        out: object,
        lse: object,
        sinks: object,
        mask: object,
        softmax_scale: float | None,
        allow_padding: bool,
        stream: int,
    ) -> None: ...
    @property
    def kernels(self) -> str: ...
    @property
    def workspace_bytes(self) -> int: ...

MAX_REQUESTS: int
MAX_QUERY_TOKENS: int
MAX_PAGE_IDS: int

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
    def cuda_index(self) -> int | None: ...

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
        cache: KvCache,
        num_heads: int,
        causal: bool,
        window: int,
        allow_splits: bool,
        fast: bool,
        reference: bool,
        max_requests: int,
        max_query_tokens: int,
        max_page_ids: int,
    ) -> None: ...
    def plan(
        self,
        query_offsets: object,
        kv_lengths: object,
        page_offsets: object,
        page_ids: object,
        stream: int,
    ) -> Plan: ...
    def run(
        self,
        q: object,
        cache: KvCache,
        out: object,
        lse: object,
        softmax_scale: float | None,
        allow_padding: bool,
        stream: int,
    ) -> None: ...
    @property
    def kernels(self) -> str: ...
    @property
    def workspace_bytes(self) -> int: ...

"""Where keys and values lie in a layer's cache, which is [pages, kv_heads, slots, 2 x head_size].

vLLM puts each key before its value. Decodes read faster if a page holds all its keys and then all
its values, so Octavo orders a page's bytes that way wherever nothing else looks inside one.
"""

from typing import Any

from torch import Tensor


def is_only_reader(impl: object, vllm_config: Any) -> bool:
    """Whether `impl` serves a layer of a model whose pages only its own back end reads.

    A KV connector stores pages or sends them elsewhere, and a layer of another back end, such as a
    drafter's, may share this one's cache.
    """
    if vllm_config is None or vllm_config.kv_transfer_config is not None:
        return False
    layers = vllm_config.compilation_config.static_forward_context.values()
    impls = [layer.impl for layer in layers if hasattr(layer, "impl")]
    return impl in impls and all(type(other) is type(impl) for other in impls)


def keys_and_values(kv_cache: Tensor, may_reorder: bool) -> tuple[Tensor, ...]:
    """Two views, each [pages, kv_heads, slots, head_size]."""
    page = kv_cache[0]
    is_dense = page.is_contiguous() or page.transpose(0, 1).is_contiguous()
    if not (may_reorder and is_dense):
        return tuple(kv_cache.chunk(2, -1))
    pages, heads, slots, _ = kv_cache.shape
    flat = kv_cache.as_strided((pages, page.numel()), (kv_cache.stride(0), 1))
    return tuple(flat.unflatten(1, (2, heads, slots, -1)).unbind(1))

"""Where keys and values lie in a layer's cache, which is [pages, kv_heads, slots, 2 x head_size].

vLLM puts each key before its value. Decodes read faster if a page holds all its keys and then all
its values, so Octavo orders a page's bytes that way wherever nothing else looks inside one.
"""

import math
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader import get_model_cls

from octavo.compat.vllm._options import option


def owns_pages(impl: object, vllm_config: Any) -> bool:
    """Whether `impl` serves a layer of a model whose pages only its own back end reads and writes.

    A KV connector stores pages or sends them elsewhere, and a layer of another back end, such as a
    drafter's, may share this one's cache.
    """
    if vllm_config is None or option(vllm_config, "octavo_page_order") == "vllm":
        return False
    if vllm_config.kv_transfer_config is not None:
        return False
    layers = vllm_config.compilation_config.static_forward_context.values()
    impls = [layer.impl for layer in layers if hasattr(layer, "impl")]
    if impl not in impls or any(type(other) is not type(impl) for other in impls):
        return False
    models = [vllm_config.model_config]
    if drafts := vllm_config.speculative_config:
        models += [drafts.target_model_config, drafts.draft_model_config]
    return all(_is_generic(get_model_cls(model)) for model in models if model is not None)


def _is_generic(model: type) -> bool:
    """Whether the class is made of vLLM's portable models, which leave a cache to its back end.

    Some of those in `vllm.models` store keys and values with fused kernels of their own, in vLLM's
    order and whatever the back end. So might a plug-in's model.
    """
    bases = [b for b in model.__mro__ if issubclass(b, nn.Module) and b is not nn.Module]
    return all(base.__module__.startswith("vllm.model_executor.") for base in bases)


def keys_and_values(kv_cache: Tensor, may_reorder: bool) -> tuple[Tensor, ...]:
    """Two views, each [pages, kv_heads, slots, head_size]."""
    page = kv_cache[0]
    is_dense = page.is_contiguous() or page.transpose(0, 1).is_contiguous()
    if not (may_reorder and is_dense and _is_addressable(kv_cache)):
        return tuple(kv_cache.chunk(2, -1))
    pages, heads, slots, _ = kv_cache.shape
    flat = kv_cache.as_strided((pages, page.numel()), (kv_cache.stride(0), 1))
    return tuple(flat.unflatten(1, (2, heads, slots, -1)).unbind(1))


def _is_addressable(kv_cache: Tensor) -> bool:
    """Kernels count offsets in 32 bits, in units that divide the page and slot strides. Reordering
    shortens the slot stride to one head's size, and so may shrink the unit."""
    pages, page_stride = kv_cache.shape[0], kv_cache.stride(0)
    unit = math.gcd(page_stride, kv_cache.shape[-1] // 2, 1 << 20)
    return bool((pages + 1) * page_stride // unit < 1 << 32)

"""When vLLM's batches are planned, and for which layers."""

from dataclasses import dataclass

from torch import Tensor

from octavo.attention import Attention


@dataclass
class OctavoMetadata:
    """vLLM's own tensors, on the device, and the plan of each layer's implementation."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    num_actual_tokens: int
    plans: "dict[object, SharedPlan]"


class SharedPlan:
    """The `Attention` of some layers. The first of them to run in a forward pass plans for all.

    So the plan is part of any CUDA graph that holds those layers, and always reads the lengths as
    they are by then: vLLM's drafters advance them between passes without building anew.
    """

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        self._batch: OctavoMetadata | None = None
        self._served: set[object] = set()

    def for_layer(self, layer: object, batch: OctavoMetadata, kv_cache: Tensor) -> Attention:
        if batch is not self._batch or layer in self._served:
            self.attention.plan_on_device(
                batch.query_start_loc,
                batch.seq_lens,
                batch.block_table,
                num_pages=kv_cache.shape[0],
            )
            self._batch = batch
            self._served.clear()
        self._served.add(layer)
        return self.attention

    def outdate(self) -> None:
        self._batch = None

"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others scale their rope."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import decoder
from octavo._families._rope import global_and_local_ropes
from octavo._families.olmo2 import olmo2, olmo_layer


@family("Olmo3ForCausalLM", **olmo2.defaults, sliding_window=4096)
def olmo3(config: Config, weights: Weights) -> ModelSpec:
    slides = config.slides(lambda index: (index + 1) % 4 != 0)
    window = config.integer("sliding_window", 0, least=0)

    def layer(index: int, at: Module) -> LayerSpec:
        if slides[index]:
            return olmo_layer(config, at, window=window, rope=1)
        return olmo_layer(config, at)

    return decoder(config, weights, layer, global_and_local_ropes(config, theta=5e5))

"""What a family is, and the config that it reads."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.modules import Weights
from octavo._core.spec import ModelSpec

_MAX_LAYERS = 2**14


@dataclass(frozen=True)
class Config(Fields):
    """A text model's config.json, over its family's defaults."""

    max_model_len: int | None
    """The user's, if any."""
    has_vision: bool

    @property
    def layers(self) -> range:
        return range(self.integer("num_hidden_layers", most=_MAX_LAYERS))

    @property
    def head_dim(self) -> int:
        usual = self.integer("hidden_size") // self.integer("num_attention_heads")
        head_dim = self.integer("head_dim", usual, most=2**16)
        if head_dim % 2:
            self.fail(f"head_dim must be even, not {head_dim}")
        return head_dim

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """For layers that differ from the rest. What is read from it counts as read from this."""
        values = cast(dict[str, Any], copy.copy(self.values))
        values.update(changes)
        return replace(self, values=values)

    def cap(self, key: str) -> float:
        """A soft cap, or 0 for none."""
        return self.positive(key) if self.get(key) else 0

    def by_layer(self, key: str, usual: Sequence[Any]) -> Sequence[Any]:
        """A list with an entry for each layer."""
        entries, count = self.get(key, usual), len(self.layers)
        if not isinstance(entries, list) or len(entries) < count:
            self.reject(key, f"a list of {count} entries")
        return entries[:count]

    def kinds(self, others: Sequence[str], usually: Callable[[int], bool]) -> Sequence[str]:
        """Each layer's: full attention, or one of `others`.

        Without `layer_types`, the family's rule says which layers are of the first of those.
        """
        names = ("full_attention", *others)
        kinds = self.by_layer("layer_types", [names[usually(index)] for index in self.layers])
        if not all(kind in names for kind in kinds):
            self.refuse("layer_types", f"Octavo has {' and '.join(names)}")
        return kinds

    def slides(self, usually: Callable[[int], bool] = lambda _: True) -> list[bool]:
        """Which layers have a window."""
        return [kind != "full_attention" for kind in self.kinds(["sliding_attention"], usually)]

    def windows(self, usually: Callable[[int], bool] = lambda _: True) -> list[int]:
        """For each layer, the keys that a token sees, itself included; 0 is all of them."""
        window = self.integer("sliding_window", 0, least=0)
        return [window if slides else 0 for slides in self.slides(usually)]


Describe = Callable[[Config, Weights], ModelSpec]


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any]
    describe: Describe


def family(architecture: str, **defaults: Any) -> Callable[[Describe], Family]:
    """`defaults` are the values of the keys that a config.json may leave out."""
    return lambda describe: Family(architecture, defaults, describe)

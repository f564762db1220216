"""Ministral: Mistral, with the window only in the layers that `layer_types` names."""

from octavo._families._family import family
from octavo._families.mistral import mistral

ministral = family("MinistralForCausalLM", **mistral.defaults)(mistral.describe)

"""transformers on a folder's dequantised weights, with FP8's rounding of activations and cache."""

import json

import torch
import transformers
from fp8_checkpoints import spread_over
from safetensors.torch import load_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

CACHE_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def codes_of(x, scale, dtype=torch.float8_e4m3fn):
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype).float()


def round_by_peak(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return codes_of(x, scale) * scale


def mix(x):
    """The orthogonal Walsh-Hadamard transform of the last axis."""
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5, matrix)
    return x.float() @ matrix


def _attention(module, q, k, v, *args, **options):
    if module.cache_type:
        k_scale, v_scale = module.kv_scales
        if module.mixes_keys:
            q, k = mix(q).to(q.dtype), mix(k)
        module.codes = (
            codes_of(k, k_scale, module.cache_type),
            codes_of(v, v_scale, module.cache_type),
        )
        k, v = (module.codes[0] * k_scale).to(q.dtype), (module.codes[1] * v_scale).to(q.dtype)
    return sdpa_attention_forward(module, q, k, v, *args, **options)


transformers.AttentionInterface.register("rounded_cache", _attention)


class Oracle:
    """`quantize` rounds each row of a 16-bit folder's matrices.

    If the folder has no KV scales, they are 1, and keys are mixed.
    """

    def __init__(self, folder, dtype, rounding, cache, quantize=False, widens_experts=False):
        self._tensors = load_file(folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config.pop("quantization_config", None)
        self.model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config),
            dtype=dtype,
            attn_implementation="rounded_cache",
        )
        for name, parameter in self.model.state_dict().items():
            stored = self._find(name, "model.embed_tokens.weight")  # A tied head is not stored.
            if stored.dtype == torch.float8_e4m3fn:
                scales = self._find(f"{name}_scale", f"{name}_scale_inv")
                parameter.data.copy_(stored.float() * spread_over(scales, stored.shape))
            elif quantize and name.endswith(("proj.weight", "proj")):
                parameter.data.copy_(round_by_peak(stored))
            else:
                parameter.data.copy_(stored)
                continue
            if name.endswith("proj.weight"):
                self._round_input(name.removesuffix(".weight"), rounding)
            elif name.endswith("experts.down_proj") and not widens_experts:
                self._round_experts_inputs(name.removesuffix(".down_proj"), rounding)

        self.attentions = [layer.self_attn for layer in self.model.model.layers]
        for layer, attention in enumerate(self.attentions):
            attention.cache_type = CACHE_TYPES.get(cache)
            attention.kv_scales = [self._kv_scale(layer, half) for half in "kv"]
            attention.mixes_keys = not torch.is_tensor(attention.kv_scales[0])

    @torch.inference_mode()
    def logprobs(self, tokens):
        """Row i predicts token i + 1."""
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    def _find(self, *names):
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def _kv_scale(self, layer, half):
        names = (f"{half}_scale", f"{half}_proj.{half}_scale", "kv_scale")
        found = self._find(*(f"model.layers.{layer}.self_attn.{name}" for name in names))
        return 1 if found is None else found.float().reshape(-1, 1, 1)

    def _round_input(self, name, rounding):
        scale = self._find(f"{name}.input_scale")
        module = self.model.get_submodule(name)
        module.register_forward_pre_hook(lambda _, x: rounded(x[0], rounding, scale))

    def _round_experts_inputs(self, name, rounding):
        """Every expert runs on every token, and each token keeps its choices."""
        experts = self.model.get_submodule(name)

        def multiply(x, part):
            scales = self._find(f"{name}.{part}_activation_scale")
            x = rounded(x, rounding, scales if scales is None else scales.max())
            return x @ getattr(experts, part).mT

        def forward(x, choices, weights):
            gate, up = multiply(x, "gate_up_proj").chunk(2, -1)
            outputs = multiply(torch.nn.functional.silu(gate) * up, "down_proj")
            chosen = outputs[choices, torch.arange(len(x))[:, None]]
            return (chosen * weights[..., None]).sum(1).to(x.dtype)

        experts.forward = forward


def rounded(x, rounding, fixed_scale):
    if rounding == "fixed":
        return (codes_of(x, fixed_scale.float()) * fixed_scale.float()).to(x.dtype)
    if rounding == "per_group":
        return torch.cat([round_by_peak(group) for group in x.split(128, -1)], -1).to(x.dtype)
    return round_by_peak(x).to(x.dtype) if rounding == "per_row" else x

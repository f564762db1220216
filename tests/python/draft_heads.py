"""Small random draft heads, saved as their authors publish them, and what they should propose.

An oracle's `logits` are for the draft at `depth` that follows `tokens`, of which the last `depth`
are the drafts before it.
"""

import copy

import torch
import transformers
from checkpoints import write_json
from safetensors.torch import load_file, save_file
from test_accuracy import randomize, reference_model
from torch.nn import functional


def _rounded(tensors):
    return {name: tensor.to(torch.bfloat16).contiguous() for name, tensor in tensors.items()}


def _norm(x, gains):
    return functional.rms_norm(x, x.shape[-1:], gains, eps=1e-6)


class Head:
    def __init__(self, folder):
        self.target = reference_model(folder, torch.float32)
        self.config = self.target.config.get_text_config()
        torch.manual_seed(1)

    @torch.inference_mode()
    def logits(self, tokens, depth):
        known = len(tokens) - depth
        result = self.target(torch.tensor([tokens[: known - 1]]), output_hidden_states=True)
        hidden = self.read([states[0] for states in result.hidden_states])
        for end in range(known, len(tokens) + 1):
            logits, carried = self.run(torch.tensor(tokens[1:end]), hidden)
            hidden = torch.cat([hidden, carried[-1:]])
        return logits[-1]


class Mtp(Head):
    """Its layer is transformers' own. It is added to the checkpoint in `folder`."""

    def __init__(self, folder):
        super().__init__(folder)
        config, width = copy.deepcopy(self.config), self.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.layer = transformers.AutoModel.from_config(config).float()
        randomize(self.layer, stored_gain=0)
        own = {
            "fc.weight": torch.randn(width, 2 * width) / width**0.5,
            "pre_fc_norm_embedding.weight": torch.randn(width) / 5,
            "pre_fc_norm_hidden.weight": torch.randn(width) / 5,
        }
        tensors = _rounded(self.layer.state_dict() | own)
        self.layer.load_state_dict(tensors, strict=False)
        self.own = {name: tensors[name].float() for name in own}
        del tensors["embed_tokens.weight"]
        stored = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
        save_file(
            stored | {f"mtp.{n}": t for n, t in tensors.items()}, folder / "model.safetensors"
        )

    def read(self, states):
        return states[-1]  # After the last norm.

    def run(self, tokens, hidden):
        embedded = self.target.get_input_embeddings()(tokens)
        embedded = _norm(embedded, 1 + self.own["pre_fc_norm_embedding.weight"])
        hidden = _norm(hidden, 1 + self.own["pre_fc_norm_hidden.weight"])
        x = torch.cat([embedded, hidden], -1) @ self.own["fc.weight"].T
        out = self.layer(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return self.target.lm_head(out), out


class Eagle3(Head):
    """In its authors' format, or with every option that speculators' format has.

    `norm` is the key of a norm before the taps' projection, if there is one.
    """

    HEADS, KV_HEADS, HEAD_DIM, ROWS, THETA = 4, 2, 32, 128, 500.0

    def __init__(self, folder, own_folder, *, as_speculators, norm=None):
        super().__init__(folder)
        self.norm = norm
        self.is_varied = as_speculators
        width, vocab_size = self.config.hidden_size, self.config.vocab_size
        self.taps = [0, 3] if as_speculators else [2, 3, 4]
        tensors = _rounded(self._random_tensors(width, vocab_size))
        self.own = {name.removeprefix("layer."): t.float() for name, t in tensors.items()}
        self.tokens = torch.randperm(vocab_size)[: self.ROWS].sort().values
        layer = "layers.0." if as_speculators else "midlayer."
        tensors = {name.replace("layer.", layer): tensor for name, tensor in tensors.items()}
        tensors["d2t"] = self.tokens - torch.arange(self.ROWS)
        own_folder.mkdir()
        save_file(tensors, own_folder / "model.safetensors")
        config = self._config(width, vocab_size) | ({norm: True} if norm else {})
        write_json(own_folder / "config.json", config)

    def _random_tensors(self, width, vocab_size):
        queries, keys = self.HEADS * self.HEAD_DIM, self.KV_HEADS * self.HEAD_DIM
        shapes = {
            "fc": (width, len(self.taps) * width),
            "layer.input_layernorm": (width,),
            "layer.hidden_norm": (width,),
            "layer.self_attn.q_proj": (queries, 2 * width),
            "layer.self_attn.k_proj": (keys, 2 * width),
            "layer.self_attn.v_proj": (keys, 2 * width),
            "layer.self_attn.o_proj": (width, queries),
            "layer.post_attention_layernorm": (width,),
            "layer.mlp.gate_proj": (256, width),
            "layer.mlp.up_proj": (256, width),
            "layer.mlp.down_proj": (width, 256),
            "norm": (width,),
            "lm_head": (self.ROWS, width),
        }
        if self.norm == "fc_norm":
            shapes |= {f"fc_norm.{i}": (width,) for i in range(len(self.taps))}
        if self.norm == "norm_before_fc":
            shapes["input_norm"] = (len(self.taps) * width,)
        if self.is_varied:
            shapes |= {f"layer.self_attn.{part}_norm": (self.HEAD_DIM,) for part in "qk"}
            shapes["embed_tokens"] = (vocab_size, width)
        return {
            f"{name}.weight": 1 + torch.randn(shape) / 2
            if "norm" in name
            else 1.5 * torch.randn(shape) / shape[1] ** 0.5
            for name, shape in shapes.items()
        }

    def _config(self, width, vocab_size):
        layer = {
            "model_type": "qwen3" if self.is_varied else "llama",
            "vocab_size": vocab_size,
            "hidden_size": width,
            "intermediate_size": 256,
            "num_hidden_layers": 1,
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.KV_HEADS,
            "head_dim": self.HEAD_DIM,
            "rope_theta": self.THETA,
            "max_position_embeddings": 32,
        }
        if not self.is_varied:
            return layer | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": self.ROWS}
        return {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "draft_vocab_size": self.ROWS,
            "eagle_aux_hidden_state_layer_ids": self.taps,
            "norm_output": True,
        }

    def read(self, states):
        taps = [states[tap] for tap in self.taps]
        if self.norm == "fc_norm":
            taps = [self._norm(x, f"fc_norm.{i}") for i, x in enumerate(taps)]
        joined = torch.cat(taps, -1)
        if self.norm == "norm_before_fc":
            joined = self._norm(joined, "input_norm")
        return self._times(joined, "fc")

    def run(self, tokens, hidden):
        table = self.own.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        normed = self._norm(hidden, "hidden_norm")
        both = torch.cat([self._norm(table[tokens], "input_layernorm"), normed], -1)
        x = (normed if self.is_varied else hidden) + self._attend(both)
        y = self._norm(x, "post_attention_layernorm")
        gated = functional.silu(self._times(y, "mlp.gate_proj")) * self._times(y, "mlp.up_proj")
        x = x + self._times(gated, "mlp.down_proj")
        out = self._norm(x, "norm")
        logits = torch.full((len(tokens), self.config.vocab_size), -torch.inf)
        logits[:, self.tokens] = self._times(out, "lm_head")
        return logits, out if self.is_varied else x

    def _attend(self, x):
        q, k, v = (
            self._times(x, f"self_attn.{part}_proj")
            .unflatten(1, (-1, self.HEAD_DIM))
            .transpose(0, 1)
            for part in "qkv"
        )
        if self.is_varied:
            q, k = self._norm(q, "self_attn.q_norm"), self._norm(k, "self_attn.k_norm")
        frequencies = self.THETA ** -(torch.arange(0, self.HEAD_DIM, 2) / self.HEAD_DIM)
        turn = torch.exp(1j * torch.outer(torch.arange(len(x)), frequencies))
        q, k = (
            torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turn).flatten(2)
            for each in (q, k)
        )
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self._times(out.transpose(0, 1).flatten(1), "self_attn.o_proj")

    def _norm(self, x, name):
        return _norm(x, self.own[f"{name}.weight"])

    def _times(self, x, name):
        return x @ self.own[f"{name}.weight"].T

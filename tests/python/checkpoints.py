"""Small model folders, written without PyTorch."""

import functools
import json

import numpy as np
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

BOS, EOS = 0, 1
VOCAB_SIZE = 384  # Larger than the tokenizer's, as in real models.

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float16",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "eos_token_id": EOS,
}
# Changes that give a model all three kinds of cache group. No published one has them all.
# States are smaller than pages, or the room that is kept for saving them would prevent preemption.
THREE_GROUPS = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "linear_attention", "sliding_attention"],
    "sliding_window": 19,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
_CORPUS = ["the cat sat on the mat and then the dog ate the hat", "你好世界 你好 héllo 🙂 🙃"] * 4


def byte_level_tokenizer():
    """Like Llama 3's and Qwen's. Some of its tokens end inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return _with_bos(tokenizer)


def sentencepiece_tokenizer():
    """Like Llama 2's and Mistral's: ▁ is a space, and unknown characters become bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "▁")]
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*"▁abcdefghijklmnopqrstuvwxyz你", *map("".join, merges)]
    vocabulary = {name: id_ for id_, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _with_bos(tokenizer)


def _with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def save_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", config)


def tiny_weights(config=CONFIG, spread=0.2):
    """Of a Llama."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = (head_dim * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    shapes = {
        "model.embed_tokens": (VOCAB_SIZE, hidden),
        "lm_head": (VOCAB_SIZE, hidden),
        "model.norm": (hidden,),
    }
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    return {
        f"{name}.weight": generator.normal(len(shape) == 1, spread, shape).astype(np.float16)
        for name, shape in shapes.items()
    }


def hybrid_weights(config, spread=0.2):
    """Of a Qwen3.5. Its states fade slowly, so that a wrong one shows in the answer."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    values = heads * value_dim
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    draw = functools.partial(np.random.default_rng(1).normal, 0, spread)
    weights = {
        name: tensor - ("norm" in name)  # Gains are stored less 1.
        for name, tensor in tiny_weights(config, spread).items()
    }
    for index, kind in enumerate(config["layer_types"]):
        at = f"model.layers.{index}"
        if kind == "linear_attention":
            for name in "qkvo":
                del weights[f"{at}.self_attn.{name}_proj.weight"]
            own = {
                "linear_attn.in_proj_qkv.weight": draw((qkv, hidden)),
                "linear_attn.in_proj_z.weight": draw((values, hidden)),
                "linear_attn.in_proj_b.weight": draw((heads, hidden)),
                "linear_attn.in_proj_a.weight": draw((heads, hidden)),
                "linear_attn.conv1d.weight": draw((qkv, 1, config["linear_conv_kernel_dim"])),
                "linear_attn.A_log": np.linspace(-8, -3, heads),
                "linear_attn.dt_bias": draw(heads),
                "linear_attn.norm.weight": 1 + draw(value_dim),
                "linear_attn.out_proj.weight": draw((hidden, values)),
            }
        else:
            queries_and_gates = 2 * config["num_attention_heads"] * head_dim
            own = {
                "self_attn.q_proj.weight": draw((queries_and_gates, hidden)),
                "self_attn.q_norm.weight": draw(head_dim),
                "self_attn.k_norm.weight": draw(head_dim),
            }
        weights |= {f"{at}.{name}": tensor.astype(np.float16) for name, tensor in own.items()}
    return weights


def save_safetensors(path, tensors, edit_header=lambda header: None):
    header, offset = {}, 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": f"F{8 * tensor.itemsize}",
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    edit_header(header)
    text = json.dumps(header).encode()  # Not padded, so the tensors may be unaligned.
    data = b"".join(tensor.tobytes() for tensor in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def save_tiny_model(folder):
    write_json(folder / "config.json", CONFIG)
    save_safetensors(folder / "model.safetensors", tiny_weights())
    save_tokenizer(folder, byte_level_tokenizer())


def write_json(path, values):
    path.write_text(json.dumps(values, indent=2))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)

"""Writes a Llama checkpoint as a GGUF file, so that llama.cpp can be timed on the same weights."""

from pathlib import Path

import gguf
import numpy as np

from octavo._checkpoint.config import read_config
from octavo._checkpoint.files import locate
from octavo._checkpoint.weights import open_weights


def write_gguf(model: str, type_name: str, path: Path) -> None:
    """Every matrix gets the type, such as BF16 or Q8_0. Any RoPE scaling is left out."""
    files = locate(model)
    config = read_config(files)
    spec, layer = config.outline, config.outline.layers[0]
    mixer, frequencies = layer.mixer, spec.ropes[0].inverse_frequencies
    if config.model_type != "llama" or config.quantization:
        raise ValueError(f"{model} is not an unquantised Llama; only those are written as GGUF")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(files.fields("config.json").integer("max_position_embeddings"))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(layer.feed.channels)
    writer.add_head_count(mixer.heads)
    writer.add_head_count_kv(mixer.kv_heads)
    writer.add_key_length(mixer.head_dim)
    writer.add_value_length(mixer.head_dim)
    writer.add_layer_norm_rms_eps(spec.norm_epsilon)
    writer.add_rope_freq_base(frequencies[1] ** (-mixer.head_dim / 2))
    writer.add_tokenizer_model("none")  # The benchmark feeds token ids.
    writer.add_vocab_size(spec.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    for name, tensor in open_weights(files).items():
        values = np.array(tensor.floats(), np.float32).reshape(tensor.shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and the checkpoint a head's two halves.
            halves = np.arange(len(values)).reshape(-1, 2, mixer.head_dim // 2)
            values = values[halves.transpose(0, 2, 1).ravel()]
        kind = gguf.GGMLQuantizationType[type_name if values.ndim == 2 else "F32"]
        their_name = f"{names[name.removesuffix('.weight')]}.weight"
        writer.add_tensor(their_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

"""Runs PyPI's vLLM, which is built for GPUs, on the CPU: `bash .ci/run vllm`.

Its scheduler, GPU model runner, cache allocation and attention layers are its own. Triton
interprets its small kernels, and PyTorch does its other operators.
"""

import os
import sys
from pathlib import Path

import pytest

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
)
sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(scope="session")
def make_llm():
    import torch
    import vllm
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    def as_on_a_gpu(selected_backend, attn_selector_config, num_heads=None):
        """vLLM's CPU platform would take its own back end, whichever is asked for."""
        refusals = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        assert refusals == []
        return selected_backend.get_path()

    CpuPlatform.get_attn_backend_cls = staticmethod(as_on_a_gpu)
    # Only vLLM's CPU builds have this operator, which binds memory to NUMA nodes.
    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "CompositeImplicitAutograd", lambda nodes: None)
    # Nor do the others have the GEMMs that vLLM would choose on a CPU with AMX.
    torch.cpu._is_amx_tile_supported = lambda: False

    def make(model, **options):
        return vllm.LLM(
            str(model),
            attention_backend="OCTAVO",
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            max_model_len=128,
            max_num_batched_tokens=24,
            max_num_seqs=4,
            block_size=16,
            kv_cache_memory_bytes=1 << 24,
            **options,
        )

    return make


@pytest.fixture(scope="session")
def gemma(make_llm, tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("gemma")
    torch.manual_seed(0)
    config = transformers.Gemma2Config(
        vocab_size=99,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.2,
        sliding_window=20,
        attn_logit_softcapping=1.5,
        query_pre_attn_scalar=16,
    )
    transformers.Gemma2ForCausalLM(config).bfloat16().save_pretrained(folder)
    return make_llm(folder, kv_cache_dtype="fp8", skip_tokenizer_init=True)

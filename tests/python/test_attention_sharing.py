"""What `octavo.attention` shares with its caller: tensors, threads and the process."""

import gc
import subprocess
import sys
import threading

import pytest
import torch
from oracle import assert_near
from running import run_python
from scene import HEADS, Scene

from octavo.attention import Attention, KvCache, append, merge


def test_cache_keeps_its_tensors_alive(device):
    scene = Scene(device, scales=(torch.tensor([0.3, 0.05]), 1.0))
    expected = scene.oracle()[0]
    shape, dtype = scene.pool.shape, scene.pool.dtype
    del scene.pool
    gc.collect()
    _takes_freed_memory = torch.zeros(shape, dtype=dtype, device=device)
    assert_near(scene.planned().run(scene.q, scene.cache), expected)


def test_a_cache_follows_tensors_that_move():
    k, v, scale = torch.zeros(4, 16, 1, 64).half(), torch.zeros(4, 16, 1, 64).half(), torch.ones(1)
    cache = KvCache(k, v, v_scale=scale)
    attention = Attention(cache, num_heads=1)
    attention.plan([0, 1], [1], [0, 1], [0])
    for tensor in (k, v, scale):
        tensor.share_memory_()
    v += 3
    scale += 1
    q = torch.ones(1, 1, 64).half()
    assert torch.equal(attention.run(q, cache), 6 * q)
    k.set_(torch.zeros(8, 16, 1, 64).half())
    with pytest.raises(ValueError, match="kv_cache: k is"):
        attention.run(q, cache)


def test_a_result_may_not_share_memory_with_itself_or_an_input(device):
    scene = Scene(device, dtype=torch.bfloat16)
    attention, q = scene.planned(), scene.q.contiguous()
    rows, lse = len(q), torch.zeros(len(q), HEADS, device=device)
    shifted = torch.zeros(rows + 1, *q.shape[1:], dtype=q.dtype, device=device)
    in_cache = scene.pool.flatten()[: q.numel()].view_as(q)
    k, slots = scene.pool[:, 0], torch.arange(len(scene.k), device=device)
    for words, call in [
        ("expand", lambda: attention.run(q, scene.cache, q[:1].clone().expand_as(q))),
        ("expand", lambda: attention.run(q, scene.cache, lse=lse[:1].expand_as(lse))),
        ("out overlaps q", lambda: attention.run(shifted[1:], scene.cache, shifted[:-1])),
        ("out overlaps k", lambda: attention.run(q, scene.cache, in_cache)),
        ("expand", lambda: merge([(q, lse)], q[:1].clone().expand_as(q))),
        ("overlaps a state's", lambda: merge([(shifted[1:], lse)], shifted[:-1])),
        ("overlaps its v", lambda: append(KvCache(k, k), scene.k, scene.v, slots)),
        ("lazy", lambda: attention.run(q._neg_view(), scene.cache)),
        ("lazy", lambda: KvCache(k._neg_view(), scene.pool[:, 1])),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("shared_pages", [0, 1])
def test_out_may_be_q_itself(device, shared_pages):
    scene = Scene(device, [(3, 70)])
    attention = Attention(scene.cache, num_heads=HEADS, max_cascade_tokens=3 * shared_pages)
    attention.plan(*scene.batch, shared_pages=shared_pages)
    expected = attention.run(scene.q, scene.cache)
    assert torch.equal(attention.run(scene.q, scene.cache, scene.q), expected)


def test_threads_may_share_an_instance():
    scene = Scene("cpu")
    attention = scene.planned()
    outs = []

    def work():
        for _ in range(10):
            attention.plan(*scene.batch)
            outs.append(attention.run(scene.q, scene.cache))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outs) == 20
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("call", ["attention.run(q, cache, out)", "merge([(q, lse)], out)"])
def test_exit_while_a_daemon_thread_is_in_a_call(call):
    script = f"""
import threading, time
import numpy as np
from octavo.attention import Attention, KvCache, merge

cache = KvCache(*np.zeros((2, 4, 16, 1, 64), np.float16))
q, out = np.zeros((2, 64, 1, 64), np.float16)
lse = np.zeros((64, 1), np.float32)
attention = Attention(cache, num_heads=1)
attention.plan([0, 64], [64], [0, 4], [0, 1, 2, 3])

def work():
    while True:
        {call}

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
time.slow_to_go = SlowToGo()
"""
    assert run_python("-c", script) == (0, "", "")


def test_import_needs_neither_torch_nor_numpy():
    check = (
        f"import sys; sys.path = {sys.path!r}; import octavo.attention; "
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.gpu
def test_attention_on_another_gpu_leaves_gpu_0_alone():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs 2 GPUs")
    script = """
import ctypes
from octavo.attention import Attention, CacheSpec

spec = CacheSpec(device="cuda:1", dtype="float16", page_size=16, num_kv_heads=1, head_dim=64)
Attention(spec, num_heads=1).plan([0, 1], [1], [0, 1], [0])
for device in (0, 1):
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    print(state(device, ctypes.byref(flags), ctypes.byref(is_active)), is_active.value)
"""
    assert run_python("-c", script) == (0, "0 0\n0 1\n", "")

import subprocess
import sys

import numpy as np
import pytest
import torch

from keelrl.toolkit.attention import AttentionOptions, TreeAttention
from keelrl.toolkit.cpu import attention
from keelrl.toolkit.packing import Pack

MAPPED = """
import ctypes
from keelrl.toolkit.cpu.tuning import tuned_allocator

class Info(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Info

def maps_large_blocks():
    before = libc.mallinfo2().field4
    libc.malloc(1 << 28)
    return libc.mallinfo2().field4 > before

with tuned_allocator(sharded=False):
    with tuned_allocator(sharded=False):
        assert not maps_large_blocks()
    assert not maps_large_blocks()
assert maps_large_blocks()
"""


@pytest.mark.slow
def test_the_allocator_is_put_back_when_the_last_worker_ends():
    subprocess.run([sys.executable, "-c", MAPPED], check=True)


def test_attention_does_without_torchs_private_kernel(monkeypatch):
    pack = Pack.of([np.arange(40), np.concatenate([np.arange(20), np.arange(20)])])
    parts = torch.randn(3, len(pack), 2, 8).unbind()
    expected = TreeAttention(pack, torch.device("cpu"))(*parts, AttentionOptions())
    monkeypatch.setattr(attention, "_FLASH", "_no_such_operator")
    torch.testing.assert_close(TreeAttention(pack, torch.device("cpu"))(*parts, AttentionOptions()), expected)

import numpy as np
import pytest
import torch

from keelrl import device
from keelrl.toolkit.attention import AttentionOptions, Reach, TreeAttention
from keelrl.toolkit.packing import Pack
from keelrl_simulate import simulated_gpu

VARIANTS = {
    "soft cap": {"softcap": 30.0},
    "sinks": {"sinks": True},
    "sinks and a window": {"sinks": True, "reach": Reach(window=128)},
    "window": {"reach": Reach(window=900)},
    "chunks": {"reach": Reach(chunk=900)},
    "latent": {"value_width": 8},
}


def peak_of_attention(rows, dtype=torch.bfloat16, sinks=False, value_width=16, **options):
    pack = Pack.of(rows)
    with simulated_gpu(shapes_only=True) as gpu:
        where = device.default_device()
        shapes = [(len(pack), 4, 16), (len(pack), 2, 16), (len(pack), 2, value_width)]
        parts = [torch.zeros(shape, dtype=dtype, device=where, requires_grad=True) for shape in shapes]
        options = AttentionOptions(sinks=torch.zeros(4, device=where) if sinks else None, **options)
        gpu.reset()
        before = gpu.ledger.allocated
        TreeAttention(pack, where)(*parts, options).sum().backward()
        return gpu.ledger.peak - before


@pytest.mark.parametrize(
    ("variant", "dtype"), [*((each, torch.bfloat16) for each in VARIANTS), ("window", torch.float32)]
)
def test_memory_is_linear_in_the_length(variant, dtype):
    def two_rows(length):
        return [np.arange(length), np.concatenate([np.arange(length // 2), -np.arange(1, length // 2)])]

    short, long = (peak_of_attention(two_rows(length), dtype, **VARIANTS[variant]) for length in (1500, 3000))
    assert long < 2.3 * short


def test_many_short_branches_do_not_copy_their_prefix_all_at_once():
    few, many = (peak_of_attention([np.append(np.arange(2000), -row) for row in range(count)]) for count in (16, 128))
    assert many < 2 * few  # Of 8 times the copies, only the indices exist at once.

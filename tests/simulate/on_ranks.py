"""Two simulated GPUs, whose collectives go over gloo. `test_backends.py` launches this."""

import pytest
import torch.distributed as dist

import keelrl
from keelrl import device
from keelrl.testing import PolicyConformance


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ("dtensor", {"precision": "bfloat16"}),
        ("dtensor", {"dtensor": {"cpu_offload": True}}),
        ("dtensor", {"parallel": {"tensor": 2}}),
        ("dtensor", {"parallel": {"context": 2}, "precision": "bfloat16"}),
        ("megatron", {"precision": "bfloat16"}),
        ("megatron", {"parallel": {"tensor": 2}}),
        ("megatron", {"parallel": {"pipeline": 2}}),
    ],
    ids=str,
)
def test_a_layout_conforms(cluster, shared_path, tiny, backend, keys):
    assert device.device_name() == "simulated GPU"
    model = [tiny("qwen3")]
    dist.broadcast_object_list(model)
    PolicyConformance(keelrl.load_backend(backend), model[0], shared_path, cluster, **keys).check_numbers()

import pytest

from keelrl import PolicyConfig
from keelrl.refit import RolloutSetup
from keelrl.toolkit.hf import Pretrained
from keelrl_simulate import simulated_gpu
from keelrl_vllm.arguments import engine_arguments

GIB = 1 << 30


def arguments(folder, colocated=False, **keys):
    config = PolicyConfig(str(folder), **keys)
    with simulated_gpu(memory=80 * GIB):
        return engine_arguments(
            RolloutSetup(config=config, pretrained=Pretrained.open(config), tokenizer=None, colocated=colocated)
        )


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({}, 0.9),
        ({"colocated": True, "max_memory_bytes": 72 * GIB}, 0.855),
        ({"colocated": True, "max_memory_bytes": 20 * GIB, "generation": {"concurrent": True}}, 0.25),
        ({"colocated": True, "max_memory_bytes": 72 * GIB, "vllm": {"gpu_memory_utilization": 0.3}}, 0.3),
    ],
)
def test_the_share_of_the_gpu_follows_the_placement(tiny, keys, share):
    assert arguments(tiny("llama"), **keys)["gpu_memory_utilization"] == pytest.approx(share)


def test_the_length_is_the_jobs_or_else_what_fits(tiny):
    assert arguments(tiny("llama"), max_total_sequence_length=50)["max_model_len"] == 50
    assert arguments(tiny("llama"))["max_model_len"] == -1

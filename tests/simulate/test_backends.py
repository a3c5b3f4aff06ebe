"""The backends on the simulated GPU, against plain transformers on the CPU."""

import pytest

import keelrl
from keelrl.testing import check_policy
from keelrl_simulate import simulated_gpu


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_dtensor_conforms(tiny, tmp_path, caplog, precision):
    with simulated_gpu() as gpu:
        check_policy(keelrl.load_backend("dtensor"), tiny("qwen3"), tmp_path, precision=precision)
    # The probe takes any exception for a model that cannot be packed, so a device fault could hide there.
    assert "falls back" not in caplog.text
    assert (gpu.operators["_varlen_attn_backward"] > 0) == (precision == "bfloat16")
    assert gpu.operators["_fused_adamw_"] > 0


def test_dtensor_on_shapes(tiny, tmp_path, caplog):
    from keelrl.testing.batches import MixedLoss, branching_batch

    with (
        simulated_gpu(shapes_only=True),
        keelrl.load_backend("dtensor").from_pretrained(tiny("qwen3")) as policy,
    ):
        data = branching_batch(101)
        policy.generate(data, max_new_tokens=4)
        policy.get_reference_policy_logprobs(data)
        policy.train(data, MixedLoss())
        policy.offload_after_refit()
        policy.train(data, MixedLoss())
    assert "falls back" not in caplog.text

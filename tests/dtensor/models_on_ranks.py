"""Hybrids, wrappers and quantized files on two ranks. `test_layouts.py` runs this file under torchrun."""

import pytest
import torch.distributed as dist

import keelrl
from keelrl.testing import PolicyConformance, check_policy
from tests.dtensor.hybrids import HYBRIDS
from tests.dtensor.layouts_on_ranks import CONTEXT, TENSOR, model_on_all_ranks
from tests.dtensor.published import QUANTIZED, check_drop_in, write_wrapper

ODD_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_hybrid_conforms(architecture, cluster, shared_path, caplog):
    model = model_on_all_ranks(shared_path / "model", architecture, **HYBRIDS[architecture])
    check_policy(keelrl.load_backend("dtensor"), model, shared_path, cluster)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize(
    ("architecture", "overrides", "layout"),
    [("qwen3_5_text", ODD_HEADS, CONTEXT), ("nemotron_h", {}, CONTEXT), ("qwen3_5_text", {}, TENSOR)],
)
def test_a_split_hybrid_has_the_right_numbers(architecture, overrides, layout, cluster, shared_path, caplog):
    model = model_on_all_ranks(shared_path / "model", architecture, **HYBRIDS[architecture] | overrides)
    PolicyConformance(keelrl.load_backend("dtensor"), model, shared_path, cluster, **layout).check_numbers()
    assert "falls back" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "backend", "layout"),
    [
        ("qwen3_5_moe", "dtensor", {}),
        ("gemma3", "dtensor", {}),
        ("deepseek_v3", "dtensor", TENSOR),
        ("gpt_oss", "dtensor", {}),
        ("gpt_oss", "megatron", {"parallel": {"expert": 2}}),
    ],
)
def test_an_export_is_a_drop_in(kind, backend, layout, cluster, shared_path, caplog):
    models = [QUANTIZED.get(kind, write_wrapper)(kind, shared_path / "model") if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(models)
    check_drop_in(models[0], shared_path / "model", shared_path / "export", backend, cluster, **layout)
    assert "converting" not in caplog.text

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.megatron.parity import assert_matches, assert_reads_experts_in_place, write_model

pytestmark = pytest.mark.slow


def test_experts_run_grouped_and_match_transformers_though_some_get_no_token(tmp_path):
    model = write_model(tmp_path / "model", "qwen3_moe", num_experts=32, num_experts_per_tok=1)
    called = set()
    with register_module_forward_pre_hook(lambda module, _: called.add(type(module).__name__)):
        assert_matches(model, tmp_path / "model")
    assert "GroupedExperts" in called
    assert "MLP" not in called


def test_the_experts_weights_are_not_copied(tmp_path, monkeypatch):
    assert_reads_experts_in_place(tmp_path / "model", monkeypatch)

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keelrl
from keelrl.testing import check_policy, tiny_model
from keelrl.testing.batches import MixedLoss, branching_batch

FUSED_WEIGHTS = {(4, 32, 32), (4, 32, 16)}


class Watch(TorchDispatchMode):
    """Notes the types that the experts multiply in, and how often their weights are cast down."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.casts = set(), 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket is torch.ops.aten._grouped_mm:
            self.dtypes.add(result.dtype)
        elif operator.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to):
            lowered = (args[0].dtype, result.dtype) == (torch.float32, torch.bfloat16)
            self.casts += lowered and result.shape in FUSED_WEIGHTS
        return result


def load(model, precision="bfloat16", **keys):
    return keelrl.load_backend("dtensor").from_pretrained(model, precision=precision, **keys)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_experts_train_in_the_compute_type_and_their_masters_move(precision, checkpointing, tiny):
    keys = {"dtensor": {"activation_checkpointing": checkpointing}, "optimizer": {"weight_decay": 0.0}}
    with load(tiny("qwen3_moe"), precision, **keys) as policy:
        masters = [shard.data for shard in policy.workers.worker.weight_shards() if ".experts." in shard.name]
        before = [master.clone() for master in masters]
        with Watch() as watch:
            policy.train(branching_batch(101), MixedLoss())
        assert watch.dtypes == {getattr(torch, precision)}
        assert {master.dtype for master in masters} == {torch.float32}
        assert not any(map(torch.equal, masters, before))


def test_the_sampler_casts_the_weights_once_until_they_change(tiny):
    with load(tiny("qwen3_moe"), generation={"min_new_tokens": 6, "max_new_tokens": 6}) as policy:
        for _ in range(2):
            with Watch() as watch:
                policy.generate(keelrl.BatchedDataDict.from_sequences([[5, 6, 7]]))
                policy.generate(keelrl.BatchedDataDict.from_sequences([[8, 9]]))
            assert (watch.dtypes, watch.casts) == ({torch.bfloat16}, 2 * len(FUSED_WEIGHTS))
            policy.train(branching_batch(101), MixedLoss())


@pytest.mark.parametrize("width", [16, 12], ids=["aligned", "too odd for bfloat16"])
def test_a_mixture_in_bfloat16_equals_transformers(width, tmp_path):
    # Each token takes every expert, so that rounding cannot change its route.
    model = tiny_model("qwen3_moe", tmp_path / "model", num_experts_per_tok=4, moe_intermediate_size=width)
    check_policy(keelrl.load_backend("dtensor"), model, tmp_path, precision="bfloat16")

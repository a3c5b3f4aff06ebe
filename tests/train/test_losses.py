import math

import pytest
import torch

from keelrl_train import DpoLoss, GrpoLoss, SftLoss
from keelrl_train.algorithms.advantages import group_advantages, overlong_penalty
from keelrl_train.config.sections import FAMILY, GrpoConfig


def advantages(rewards, **options):
    return group_advantages(torch.tensor(rewards), GrpoConfig(**options))


def counts(data):
    return torch.tensor(float(len(data["token_mask"]))), data["token_mask"].sum().float()


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_and_a_group_of_one_have_no_advantage(scale):
    assert not advantages([[0.35] * 8], scale=scale).any()
    assert not advantages([[0.1] * 3, [0.7] * 3], scale=scale, baseline="leave_one_out").any()
    assert not advantages([[0.0, 0.0], [1.0, 1.0]], scale=scale).any()
    assert not advantages([[1.0], [0.0]], scale=scale, baseline="leave_one_out").any()


def test_leave_one_out():
    found = advantages([[1.0, 0, 0, 0]], baseline="leave_one_out", scale="none")
    torch.testing.assert_close(found, torch.tensor([[1, -1 / 3, -1 / 3, -1 / 3]]))


def test_advantages_are_scaled_by_their_group_or_by_the_batch():
    rewards = [[1.0, 0.0], [4.0, 0.0]]
    assert advantages(rewards)[:, 0].tolist() == pytest.approx([0.5**0.5] * 2, abs=2e-4)
    spread = math.sqrt(10.75 / 3)
    assert advantages(rewards, scale="batch")[:, 0].tolist() == pytest.approx([0.5 / spread, 2 / spread], abs=2e-4)


def test_the_overlong_penalty_is_a_ramp():
    assert [overlong_penalty(length, 100, 0.2) for length in (10, 80, 90, 100, 300)] == [0, 0, -0.5, -1, -1]
    assert overlong_penalty(2, 2, 0.2) == 0


def test_a_masked_infinity_leaves_the_kl_and_its_gradient_finite():
    logprobs = torch.tensor([[-1.0, -1e10]], requires_grad=True)
    data = {
        "token_mask": torch.tensor([[1, 0]]),
        "advantages": torch.zeros(1),
        "reference_logprobs": torch.tensor([[-1.0, 0]]),
    }
    loss, metrics = GrpoLoss(GrpoConfig(kl_coef=1.0))(logprobs, data, *counts(data))
    loss.backward()
    assert (loss, metrics["kl_sum"]) == (0, 0)
    assert logprobs.grad.tolist() == [[0, 0]]


def test_importance_weights_are_truncated_and_the_mismatch_is_measured():
    logprobs = torch.tensor([[0.4, 0.1, 0.2]]).log().requires_grad_()
    data = {
        "token_mask": torch.ones(1, 3),
        "advantages": torch.ones(1),
        "sampler_logprobs": torch.tensor([[0.1, 0.2, 0.2]]).log(),
    }
    loss, metrics = GrpoLoss(GrpoConfig(importance_cap=2.0))(logprobs, data, *counts(data))
    loss.backward()
    torch.testing.assert_close(logprobs.grad, -torch.tensor([[2, 0.5, 1]]) / 3)
    assert metrics["mismatch_sum"].item() == pytest.approx(4 + 2 + 1)


def test_rows_of_zero_advantage_are_inactive_unless_another_term_needs_them():
    data = {
        "token_mask": torch.ones(3, 2),
        "advantages": torch.tensor([0.0, 1.0, 1.0]),
        "sample_mask": torch.tensor([1, 1, 0]),
    }
    assert GrpoLoss().active_rows(data).tolist() == [False, True, False]
    assert GrpoLoss(GrpoConfig(kl_coef=0.1)).active_rows(data).tolist() == [True, True, False]
    assert GrpoLoss(GrpoConfig(entropy_coef=0.1)).active_rows(data).tolist() == [True, True, False]
    assert GrpoLoss().active_rows(data | {"advantages": torch.zeros(3)}).tolist() == [True, False, False]


def test_sft_is_a_mean_over_tokens_not_over_micro_batches():
    logprobs, mask = torch.tensor([[-4.0, 0, 0], [0, 0, 0]]), torch.tensor([[1, 0, 0], [1, 1, 1]])
    shares = [
        SftLoss()(logprobs[[row]], {"token_mask": mask[[row]]}, *counts({"token_mask": mask}))[0] for row in (0, 1)
    ]
    assert sum(shares) == 1


@pytest.mark.parametrize(
    "loss_fn",
    [
        SftLoss(),
        DpoLoss(),
        *(GrpoLoss(GrpoConfig(**keys, kl_coef=0.1, entropy_coef=0.1), 5) for keys in FAMILY.values()),
    ],
)
def test_shares_add_up_in_any_order_of_rows(loss_fn):
    torch.manual_seed(0)
    logprobs = -torch.rand(6, 5)
    data = {name: -torch.rand(6, 5) for name in ("old_logprobs", "reference_logprobs", "entropy")}
    data |= {"token_mask": torch.rand(6, 5) < 0.6, "advantages": torch.randn(6)}
    data |= {"unit_id": torch.arange(6) // 2, "chosen": torch.arange(6) % 2 == 0}
    parts = [[3, 2], [5, 0, 4, 1]]
    shares = [loss_fn(logprobs[rows], {key: data[key][rows] for key in data}, *counts(data))[0] for rows in parts]
    torch.testing.assert_close(sum(shares), loss_fn(logprobs, data, *counts(data))[0])

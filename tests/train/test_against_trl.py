"""Our losses, through a real policy, against TRL's trainers on the same batch. One SGD step of rate 1 is -gradient."""

import pytest
import torch
from datasets import Dataset

import keelrl
from keelrl_train import GrpoLoss, load_config, train
from keelrl_train.config.sections import FAMILY, GrpoConfig
from tests.train.support import digits, read_jsonl, weights, write_jsonl

pytestmark = pytest.mark.slow

PLAIN_STEP = {"optimizer": {"name": "sgd", "lr": 1.0}, "max_grad_norm": None}
PROMPT, RESPONSE, ROWS = 3, 6, 4


def trl_arguments(tmp_path, **keys):
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
    return plain | {"output_dir": str(tmp_path / "trl"), "per_device_train_batch_size": ROWS} | keys


def assert_same_step(trainer, inputs, loss, before, after):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    before, after = weights(before), weights(after)
    for name, parameter in trainer.model.named_parameters():
        assert parameter.grad.abs().max() > 1e-4
        torch.testing.assert_close(before[name] - after[name], parameter.grad, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"loss_type": "dapo"}),
        ({"normalize": "sequence", "kl_coef": 0.1}, {"loss_type": "grpo", "beta": 0.1}),
        (FAMILY["dapo"], {"loss_type": "dapo", "epsilon_high": 0.28}),
        (FAMILY["dr_grpo"], {"loss_type": "dr_grpo"}),
        (
            FAMILY["gspo"],
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        ({"entropy_coef": 0.05}, {"loss_type": "dapo", "entropy_coef": 0.05}),
        (FAMILY["cispo"] | {"ratio_cap": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
        (FAMILY["sapo"], {"loss_type": "sapo"}),
        (
            FAMILY["sapo"] | {"sapo_temperatures": (0.5, 3.0)},
            {"loss_type": "sapo", "sapo_temperature_pos": 0.5, "sapo_temperature_neg": 3.0},
        ),
        ({"ratio_cap": 1.25}, {"delta": 1.25}),
        ({"kl_coef": 0.1, "unbiased_kl": True}, {"beta": 0.1, "use_bias_correction_kl": True}),
        *(
            (
                {"importance_level": level, "importance_mode": mode, "importance_floor": 0.7, "importance_cap": 1.3},
                {
                    "vllm_importance_sampling_mode": f"{level}_{mode}",
                    "vllm_importance_sampling_clip_min": 0.7,
                    "vllm_importance_sampling_clip_max": 1.3,
                },
            )
            for level in ("token", "sequence")
            for mode in ("truncate", "mask")
        ),
    ],
    ids=lambda keys: ",".join(map(str, keys.values())),
)
def test_the_grpo_family(model, tmp_path, ours, theirs):
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    ids, lengths = torch.randint(3, 90, (ROWS, PROMPT + RESPONSE)), PROMPT + torch.tensor([6, 1, 4, 5])
    ids[:, :PROMPT] = ids[0, :PROMPT]
    positions = torch.arange(PROMPT + RESPONSE)
    mask = ((positions >= PROMPT) & (positions < lengths[:, None])).long()
    batch = {
        "input_ids": ids,
        "input_lengths": lengths,
        "token_mask": mask,
        "advantages": torch.tensor([1.2, -0.7, 0.4, -0.9]),
    }
    policy_keys = {"generation": {"temperature": 0.7}, "train_micro_batch_size": 3, **PLAIN_STEP}
    with keelrl.load_backend("dtensor").from_pretrained(model, **policy_keys) as policy:
        logprobs = policy.get_logprobs(batch)["logprobs"]
        batch |= {name: logprobs + 0.3 * torch.randn(ids.shape) for name in ("old_logprobs", "reference_logprobs")}
        batch["sampler_logprobs"] = batch["old_logprobs"] + 0.3 * torch.randn(ids.shape)
        result = policy.train(batch, GrpoLoss(GrpoConfig(**ours), RESPONSE))
        policy.export_hf(tmp_path / "after")
    assert 0 < sum(result["all_mb_metrics"]["clipped_tokens"]) < mask.sum() or ours["objective"] == "sapo"
    drift = (batch["old_logprobs"] - batch["sampler_logprobs"]) * mask
    for ratios in (drift[mask.bool()].exp(), drift.sum(dim=1).exp()):
        assert 0 < ((ratios > 0.7) & (ratios < 1.3)).sum() < len(ratios), "The bounds must matter."

    sampling = {"num_generations": ROWS, "max_completion_length": RESPONSE, "temperature": 0.7}
    arguments = GRPOConfig(**trl_arguments(tmp_path, **sampling, **{"use_bias_correction_kl": False} | theirs))
    trainer = GRPOTrainer(model, digits, arguments, Dataset.from_list([{"prompt": "unused"}]))
    trainer.use_vllm = "importance_cap" in ours  # The loss asks only this, and needs no engine.
    inputs = {
        "sampling_per_token_logps": batch["sampler_logprobs"][:, PROMPT:],
        "prompt_ids": ids[:, :PROMPT],
        "prompt_mask": torch.ones_like(ids[:, :PROMPT]),
        "completion_ids": ids[:, PROMPT:],
        "completion_mask": mask[:, PROMPT:],
        "advantages": batch["advantages"],
        "old_per_token_logps": batch["old_logprobs"][:, PROMPT:],
        "ref_per_token_logps": batch["reference_logprobs"][:, PROMPT:],
        "num_items_in_batch": mask.sum(),
    }
    assert_same_step(trainer, inputs, result["loss"].item(), model, tmp_path / "after")


def test_gdpos_advantages(settings, model, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    def correct(completions, **_):
        return [1, 0, 0, 1, 0.35, 0.35, 0.35, 0.35]

    def length(completions, **_):
        return [-30, -12, None, -7, -5, -50, -8, -9]

    terms = [{"function": correct, "weight": 2}, {"function": length, "weight": 0.5}]
    result = train(settings(algorithm="gdpo", reward=terms, steps=1, prompts_per_step=2))
    ours = [sample["advantage"] for sample in read_jsonl(result.output_dir / "samples.jsonl")]

    keys = {
        "num_generations": 4,
        "max_completion_length": 2,
        "per_device_train_batch_size": 8,
        "reward_weights": [2, 0.5],
    }
    arguments = GRPOConfig(**trl_arguments(tmp_path, multi_objective_aggregation="normalize_then_sum", **keys))
    trainer = GRPOTrainer(model, [correct, length], arguments, Dataset.from_list([{"prompt": "unused"}]))
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([{"prompt": "1"}] * 8)["advantages"]
    assert ours == pytest.approx(theirs.tolist(), abs=1e-5)


def test_sft_from_the_same_rows(settings, model, tmp_path):
    from trl import SFTConfig, SFTTrainer

    rows = [{"prompt": f"Count to {n}:", "completion": " 1 2 3 4"[: 2 * n]} for n in range(1, ROWS + 1)]
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", rows)}
    result = train(
        settings(algorithm="sft", data=data, steps=1, policy=PLAIN_STEP | {"generation": {"temperature": 0.5}})
    )
    trainer = SFTTrainer(model, SFTConfig(**trl_arguments(tmp_path)), train_dataset=Dataset.from_list(rows))
    inputs = trainer.data_collator(list(trainer.train_dataset))
    assert_same_step(trainer, inputs, result.metrics[0]["loss"], model, result.model_dir)


def test_dpo_from_the_same_rows_once_the_policy_has_left_the_reference(settings, model, tmp_path):
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    rows = [{"prompt": f"Say {n}:", "chosen": f" {n}", "rejected": " no" * n} for n in range(1, ROWS + 1)]
    keys = {"algorithm": "dpo", "data": {"train": write_jsonl(tmp_path / "rows.jsonl", rows)}, "dpo": {"beta": 0.05}}
    keys["policy"] = PLAIN_STEP | {"generation": {"temperature": 0.5}}
    first, second = (train(load_config(settings(f"run{steps}", steps=steps, **keys))) for steps in (1, 2))
    arguments = DPOConfig(**trl_arguments(tmp_path, beta=0.05))
    reference = AutoModelForCausalLM.from_pretrained(model)
    trainer = DPOTrainer(str(first.model_dir), reference, arguments, train_dataset=Dataset.from_list(rows))
    inputs = trainer.data_collator(list(trainer.train_dataset))
    assert second.metrics[1]["margin"] > 0.01
    assert_same_step(trainer, inputs, second.metrics[1]["loss"], first.model_dir, second.model_dir)

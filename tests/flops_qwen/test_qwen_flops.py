import random

import pytest
from transformers import AutoConfig

from keelrl.testing.flops import check_flops_formula, random_sizes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"])
def test_formula_matches_the_counter(family, seed):
    rng = random.Random(f"{family}{seed}")
    keys = random_sizes(rng) | {"use_sliding_window": seed % 2 == 0, "sliding_window": rng.choice([3, 8])}
    keys |= {"max_window_layers": rng.randint(1, 2), "attention_bias": seed % 3 == 0, "qkv_bias": seed % 3 == 1}
    if family.startswith("qwen3") or seed < 3:
        keys["head_dim"] = rng.choice([4, 16])
    if family.endswith("_moe"):
        keys |= {
            "num_experts": rng.randint(3, 6) if seed else 0,
            "num_experts_per_tok": rng.randint(1, 3),
            "moe_intermediate_size": rng.randint(5, 19),
            "shared_expert_intermediate_size": rng.randint(21, 40),
            "decoder_sparse_step": 2 if seed in (2, 3) else 1,
            "mlp_only_layers": [1] if seed in (3, 4) else [],
        }
    check_flops_formula(AutoConfig.for_model(family, **keys))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_hybrids_formula_matches_the_counter(family, seed):
    rng = random.Random(f"{family}{seed}")
    keys = random_sizes(rng) | {"full_attention_interval": 2, "head_dim": 16, "attention_bias": seed == 1}
    keys |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 + 4 * seed, "linear_conv_kernel_dim": 3 + seed}
    keys |= {"linear_key_head_dim": rng.choice([5, 9]), "linear_value_head_dim": rng.choice([4, 7])}
    if family != "qwen3_5_text":
        keys |= {"num_experts": rng.randint(3, 6), "num_experts_per_tok": 2, "moe_intermediate_size": 11}
        keys |= {"shared_expert_intermediate_size": 17, "decoder_sparse_step": 1 + seed}
    check_flops_formula(AutoConfig.for_model(family, **keys))

import random

import pytest
from transformers import AutoConfig

from keelrl.testing.flops import check_flops_formula, random_sizes


@pytest.mark.parametrize("seed", range(3))
def test_formula_matches_the_counter(seed):
    rng = random.Random(seed)
    keys = random_sizes(rng) | {"hybrid_override_pattern": "ME*-M", "num_hidden_layers": 5, "head_dim": 10}
    keys |= {"mamba_num_heads": 6, "n_groups": seed + 1, "mamba_head_dim": rng.choice([5, 8]), "ssm_state_size": 7}
    keys |= {"conv_kernel": rng.randint(2, 4), "chunk_size": 4, "use_conv_bias": seed > 0, "use_bias": seed == 1}
    keys |= {"n_routed_experts": rng.randint(3, 6), "moe_intermediate_size": 9, "moe_latent_size": 11 * seed or None}
    keys |= {"moe_shared_expert_intermediate_size": 13, "mlp_bias": seed == 2}
    check_flops_formula(AutoConfig.for_model("nemotron_h", **keys))

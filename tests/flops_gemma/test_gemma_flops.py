import random

import pytest
from transformers import AutoConfig

from keelrl.testing.flops import check_flops_formula, random_sizes


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text"])
def test_formula_matches_the_counter(family, seed):
    rng = random.Random(f"{family}{seed}")
    keys = random_sizes(rng) | {"head_dim": rng.choice([4, 16]), "attention_bias": seed == 1}
    if family != "gemma":
        kinds = [("full_attention", "sliding_attention")[layer % 2] for layer in range(keys["num_hidden_layers"])]
        keys |= {"sliding_window": rng.choice([3, 8]), "layer_types": kinds}
    check_flops_formula(AutoConfig.for_model(family, **keys))


@pytest.mark.parametrize(
    "variant",
    [
        {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_bias": True},
        {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 7},
    ],
)
def test_gemma4_matches_the_counter(variant):
    keys = random_sizes(random.Random(str(variant))) | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4}
    keys |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    keys |= {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 99}
    check_flops_formula(AutoConfig.for_model("gemma4", text_config=keys | variant))

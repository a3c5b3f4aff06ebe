import random

import pytest
from transformers import AutoConfig

from keelrl.testing.flops import check_flops_formula, random_sizes


@pytest.mark.parametrize("seed", range(3))
def test_formula_matches_the_counter(seed):
    rng = random.Random(seed)
    keys = random_sizes(rng) | {"head_dim": rng.choice([4, 16]), "sliding_window": rng.choice([3, 8])}
    keys |= {"num_local_experts": rng.randint(3, 6), "num_experts_per_tok": seed + 1, "attention_bias": seed > 0}
    check_flops_formula(AutoConfig.for_model("gpt_oss", **keys))

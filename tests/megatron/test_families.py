"""Each setting that a family maps, against transformers, and each that it refuses."""

import attrs
import pytest

import keelrl
from keelrl_megatron import Family, Rows
from keelrl_megatron.families.builtin import LLAMA
from tests.megatron.parity import assert_matches, write_model

pytestmark = pytest.mark.slow


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 50.0, "factor": 4.0, **parameters}}


SHORT = {"original_max_position_embeddings": 16}
VARIANTS = {
    "llama3 rope, tied": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT) | {"tie_word_embeddings": True},
    ),
    "linear rope, wide heads": ("llama", rope("linear") | {"head_dim": 12}),
    "attention bias only": ("llama", {"attention_bias": True}),
    "mlp bias only, gelu": ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
    "padding token in the rows": ("llama", {"pad_token_id": 3}),
    "window": ("mistral", {"sliding_window": 4}),
    "yarn, some windows": (
        "qwen2",
        rope("yarn", **SHORT) | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "head norms with bias": ("qwen3", {"attention_bias": True}),
    "mixture": ("qwen3_moe", {}),
    "one raw expert, a dense layer": (
        "qwen3_moe",
        {"num_experts_per_tok": 1, "norm_topk_prob": False, "mlp_only_layers": [0]},
    ),
    "mixtral, window": ("mixtral", {"sliding_window": 4}),
    "gated shared expert, a dense layer": (
        "qwen2_moe",
        {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 3},
    ),
    "half rotary, norms and biases": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    "sinks, clamped experts": ("gpt_oss", {}),
    "latent yarn": ("deepseek_v3", rope("yarn", mscale=0.7, mscale_all_dim=1.3, **SHORT) | {"rms_norm_eps": 1e-2}),
    "latent, plain queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers(variant, tmp_path):
    model_type, overrides = VARIANTS[variant]
    assert_matches(write_model(tmp_path / "model", model_type, **overrides), tmp_path / "model")


@pytest.mark.parametrize(
    ("model_type", "overrides", "named"),
    [
        ("gemma", {}, "'gemma'.*llama"),
        ("llama", rope("dynamic"), "rope_type='dynamic'"),
        ("llama", rope("linear", partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gpt_oss", {"swiglu_alpha": 2.0}, "swiglu_alpha=2.0"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias=True"),
    ],
)
def test_what_is_not_mapped_is_refused_by_name(model_type, overrides, named, tmp_path):
    write_model(tmp_path, model_type, **overrides)
    with pytest.raises(keelrl.ModelError, match=named):
        keelrl.load_backend("megatron").from_pretrained(tmp_path)


@pytest.fixture
def add_family():
    class Plugin:
        @keelrl.hookimpl
        def keelrl_megatron_families(self):
            return families

    families, plugin = {}, Plugin()
    keelrl.register(plugin)
    yield families.update
    keelrl.unregister(plugin)


def test_a_third_party_adds_a_family_through_the_hook(add_family, tmp_path):
    """Granite is Llama with four multipliers. This family maps one, so the others must have their defaults."""
    add_family(
        granite=Family(
            settings=lambda hf: {**LLAMA.settings(hf), "softmax_scale": hf.attention_multiplier}, weights=LLAMA.weights
        )
    )
    assert_matches(write_model(tmp_path / "model", "granite", attention_multiplier=0.2), tmp_path / "model")

    write_model(tmp_path / "scaled", "granite", logits_scaling=8.0)
    with pytest.raises(keelrl.ModelError, match=r"logits_scaling=8\.0"):
        keelrl.load_backend("megatron").from_pretrained(tmp_path / "scaled")


@pytest.mark.parametrize(
    ("rules", "named"),
    [({}, r"no rule for .*embedding"), ({"output_layer.weight": Rows("head.weight")}, r"head\.weight")],
)
def test_a_faulty_family_is_refused_by_name(rules, named, add_family, tmp_path):
    add_family(granite=attrs.evolve(LLAMA, weights=rules and {**LLAMA.weights, **rules}))
    write_model(tmp_path, "granite")
    with pytest.raises(keelrl.ModelError, match=named):
        keelrl.load_backend("megatron").from_pretrained(tmp_path)


def test_a_config_without_a_field_of_its_family_is_refused_by_name(add_family, tmp_path):
    add_family(gemma=LLAMA)
    write_model(tmp_path, "gemma", hidden_act="silu")
    with pytest.raises(keelrl.ModelError, match="mlp_bias"):
        keelrl.load_backend("megatron").from_pretrained(tmp_path)

"""The mixtures of experts that come with the backend."""

import math
from typing import Any

from keelrl_megatron.families import builtin
from keelrl_megatron.families.builtin import ATTENTION, DENSE, HF_ATTENTION, HF_MLP, MLP, WINDOW_SWITCHES, gated_mlp
from keelrl_megatron.families.family import Family, require
from keelrl_megatron.families.weights import Rows, StackedExpert, Whole


def _mixtral(hf: Any) -> dict[str, Any]:
    return builtin.mistral(hf) | _experts(hf, hf.num_local_experts, hf.intermediate_size)


def _qwen2_moe(hf: Any) -> dict[str, Any]:
    return {
        **builtin.decoder(hf),
        **builtin.windows(hf),
        **_qwen_experts(hf),
        "add_qkv_bias": hf.qkv_bias,
        "moe_shared_expert_intermediate_size": hf.shared_expert_intermediate_size,
        "moe_shared_expert_gate": True,
    }


def _qwen3_moe(hf: Any) -> dict[str, Any]:
    return builtin.mistral(hf) | builtin.attention_bias(hf) | _qwen_experts(hf) | {"qk_layernorm": True}


def _glm4_moe(hf: Any) -> dict[str, Any]:
    attention = {"add_qkv_bias": hf.attention_bias, "qk_layernorm": hf.use_qk_norm}
    return builtin.decoder(hf, partial_rotary=True) | attention | _deepseek_experts(hf)


def _gpt_oss(hf: Any) -> dict[str, Any]:
    return {
        **builtin.decoder(hf),
        **builtin.windows(hf),
        **builtin.attention_bias(hf),
        **_experts(hf, hf.num_local_experts, hf.intermediate_size),
        "attention_sinks": True,
        "add_bias_linear": True,
        "expert_tensor_parallel_size": 1,
        "activation_func_clamp_value": hf.swiglu_limit,
    }


def _deepseek_v3(hf: Any) -> dict[str, Any]:
    require(hf, "attention_bias", False)
    require(hf, "num_key_value_heads", hf.num_attention_heads)
    rope = hf.rope_parameters
    stretch = math.log(max(rope["factor"], 1)) if rope["rope_type"] != "default" else 0
    return {
        **builtin.decoder(hf),
        **_deepseek_experts(hf),
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "rotary_pairs_adjacent": bool(hf.rope_interleave),
        "softmax_scale": (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * stretch) ** 2 / math.sqrt(hf.qk_head_dim),
    }


def _experts(hf: Any, count: int, width: int) -> dict[str, Any]:
    return {"num_moe_experts": count, "moe_ffn_hidden_size": width, "moe_router_topk": hf.num_experts_per_tok}


def _qwen_experts(hf: Any) -> dict[str, Any]:
    dense_only, step = hf.mlp_only_layers, hf.decoder_sparse_step
    return {
        **_experts(hf, hf.num_experts, hf.moe_intermediate_size),
        "moe_layer_freq": [int(i not in dense_only and (i + 1) % step == 0) for i in range(hf.num_hidden_layers)],
        "moe_router_normalize": hf.norm_topk_prob,
    }


def _deepseek_experts(hf: Any) -> dict[str, Any]:
    return {
        **_experts(hf, hf.n_routed_experts, hf.moe_intermediate_size),
        "moe_shared_expert_intermediate_size": hf.moe_intermediate_size * hf.n_shared_experts or None,
        "moe_layer_freq": [int(i >= hf.first_k_dense_replace) for i in range(hf.num_hidden_layers)],
        "moe_router_normalize": bool(hf.norm_topk_prob),
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": hf.n_group,
        "moe_router_group_topk": hf.topk_group,
        "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
    }


_EXPERT = f"{MLP}.experts.local_experts.*"
_MIXTURE = {
    **DENSE,
    f"{MLP}.router.weight": Whole(f"{HF_MLP}.gate.weight"),
    f"{MLP}.router.expert_bias": Whole(f"{HF_MLP}.gate.e_score_correction_bias"),
    **gated_mlp(_EXPERT, f"{HF_MLP}.experts.*"),
    **gated_mlp(f"{MLP}.shared_experts", f"{HF_MLP}.shared_experts"),
}
_LATENT_ATTENTION = {
    f"{ATTENTION}.linear_q_proj.weight": Rows(f"{HF_ATTENTION}.q_proj.weight"),
    f"{ATTENTION}.linear_q_down_proj.weight": Rows(f"{HF_ATTENTION}.q_a_proj.weight"),
    f"{ATTENTION}.q_layernorm.weight": Whole(f"{HF_ATTENTION}.q_a_layernorm.weight"),
    f"{ATTENTION}.linear_q_up_proj.weight": Rows(f"{HF_ATTENTION}.q_b_proj.weight"),
    f"{ATTENTION}.linear_kv_down_proj.weight": Rows(f"{HF_ATTENTION}.kv_a_proj_with_mqa.weight"),
    f"{ATTENTION}.kv_layernorm.weight": Whole(f"{HF_ATTENTION}.kv_a_layernorm.weight"),
    f"{ATTENTION}.linear_kv_up_proj.weight": Rows(f"{HF_ATTENTION}.kv_b_proj.weight"),
}
_MIXTRAL = {
    f"{MLP}.router.weight": Whole("model.layers.*.block_sparse_moe.gate.weight"),
    **gated_mlp(_EXPERT, "model.layers.*.block_sparse_moe.experts.*", ("w1", "w3", "w2")),
}
_GATED_SHARED_EXPERT = {
    f"{MLP}.shared_experts.gate_weight": Whole(f"{HF_MLP}.shared_expert_gate.weight"),
    **gated_mlp(f"{MLP}.shared_experts", f"{HF_MLP}.shared_expert"),
}
_GPT_OSS = {
    f"{ATTENTION}.core_attention.sinks": Rows(f"{HF_ATTENTION}.sinks"),
    f"{MLP}.router.weight": Whole(f"{HF_MLP}.router.weight"),
    f"{MLP}.router.bias": Whole(f"{HF_MLP}.router.bias"),
    f"{_EXPERT}.linear_fc1.weight": StackedExpert(f"{HF_MLP}.experts.gate_up_proj"),
    f"{_EXPERT}.linear_fc1.bias": StackedExpert(f"{HF_MLP}.experts.gate_up_proj_bias"),
    f"{_EXPERT}.linear_fc2.weight": StackedExpert(f"{HF_MLP}.experts.down_proj"),
    f"{_EXPERT}.linear_fc2.bias": StackedExpert(f"{HF_MLP}.experts.down_proj_bias"),
}

MIXTRAL = Family(settings=_mixtral, weights=DENSE | _MIXTRAL, ignored=("router_jitter_noise",))
QWEN2_MOE = Family(settings=_qwen2_moe, weights=_MIXTURE | _GATED_SHARED_EXPERT, ignored=WINDOW_SWITCHES)
QWEN3_MOE = Family(settings=_qwen3_moe, weights=_MIXTURE, ignored=WINDOW_SWITCHES)
GLM4_MOE = Family(settings=_glm4_moe, weights=_MIXTURE, ignored=("num_mtp_layers",))
GPT_OSS = Family(settings=_gpt_oss, weights=DENSE | _GPT_OSS)
DEEPSEEK_V3 = Family(settings=_deepseek_v3, weights=_MIXTURE | _LATENT_ATTENTION, ignored=("num_mtp_layers",))

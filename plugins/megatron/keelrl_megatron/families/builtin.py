"""The dense families that come with the backend, and what the mixtures take from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from keelrl_megatron.families.family import Family, require, unsupported
from keelrl_megatron.families.weights import Columns, QueryGroups, Rows, Rule, Vocabulary, Whole

_ACTIVATIONS = {"silu": functional.silu, "swish": functional.silu, "gelu": functional.gelu, "relu": functional.relu}
# `dynamic` and `longrope` change with the longest row of a batch, so results would depend on the batching.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _rotary(hf: Any, head_dim: int, partial: bool) -> dict[str, Any]:
    rope = hf.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise unsupported(hf, "rope_parameters.rope_type", rope["rope_type"], _ROPE_TYPES)
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and not partial:
        raise unsupported(hf, "rope_parameters.partial_rotary_factor", share, (1,))
    if rope["rope_type"] == "default":
        width = int(head_dim * share)
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)
    return {"rotary_frequencies": tuple(frequencies.tolist()), "rotary_scale": scale, "rotary_leads": partial}


def decoder(hf: Any, partial_rotary: bool = False) -> dict[str, Any]:
    require(hf, "hidden_act", *_ACTIVATIONS)
    require(hf, "quantization_config", None)
    require(hf, "is_causal", True)
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": head_dim,
        "vocab_size": hf.vocab_size,
        "padding_token": hf.pad_token_id,
        "share_embeddings_and_output_weights": hf.tie_word_embeddings,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": _ACTIVATIONS[hf.hidden_act],
        "add_bias_linear": False,
        **_rotary(hf, head_dim, partial_rotary),
    }


def attention_bias(hf: Any) -> dict[str, Any]:
    return {"add_qkv_bias": hf.attention_bias, "attention_output_bias": hf.attention_bias}


def windows(hf: Any) -> dict[str, Any]:
    return {"windows": tuple(hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types)}


def _llama(hf: Any) -> dict[str, Any]:
    return decoder(hf) | attention_bias(hf) | {"add_bias_linear": hf.mlp_bias}


def mistral(hf: Any) -> dict[str, Any]:
    return decoder(hf) | {"windows": (hf.sliding_window,) * hf.num_hidden_layers}


def _qwen2(hf: Any) -> dict[str, Any]:
    return decoder(hf) | windows(hf) | {"add_qkv_bias": True}


def _qwen3(hf: Any) -> dict[str, Any]:
    return decoder(hf) | windows(hf) | attention_bias(hf) | {"qk_layernorm": True}


def gated_mlp(ours: str, theirs: str, parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, Rule]:
    gate, up, down = (f"{theirs}.{part}" for part in parts)
    return {
        f"{ours}.linear_fc1.weight": Rows(f"{gate}.weight", f"{up}.weight"),
        f"{ours}.linear_fc1.bias": Rows(f"{gate}.bias", f"{up}.bias"),
        f"{ours}.linear_fc2.weight": Columns(f"{down}.weight"),
        f"{ours}.linear_fc2.bias": Whole(f"{down}.bias"),
    }


ATTENTION, HF_ATTENTION = "decoder.layers.*.self_attention", "model.layers.*.self_attn"
MLP, HF_MLP = "decoder.layers.*.mlp", "model.layers.*.mlp"

DENSE = {
    "embedding.word_embeddings.weight": Vocabulary("model.embed_tokens.weight"),
    "output_layer.weight": Vocabulary("lm_head.weight"),
    "decoder.final_layernorm.weight": Whole("model.norm.weight"),
    "decoder.layers.*.input_layernorm.weight": Whole("model.layers.*.input_layernorm.weight"),
    "decoder.layers.*.pre_mlp_layernorm.weight": Whole("model.layers.*.post_attention_layernorm.weight"),
    f"{ATTENTION}.linear_qkv.weight": QueryGroups(*(f"{HF_ATTENTION}.{part}_proj.weight" for part in "qkv")),
    f"{ATTENTION}.linear_qkv.bias": QueryGroups(*(f"{HF_ATTENTION}.{part}_proj.bias" for part in "qkv")),
    f"{ATTENTION}.linear_proj.weight": Columns(f"{HF_ATTENTION}.o_proj.weight"),
    f"{ATTENTION}.linear_proj.bias": Whole(f"{HF_ATTENTION}.o_proj.bias"),
    f"{ATTENTION}.q_layernorm.weight": Whole(f"{HF_ATTENTION}.q_norm.weight"),
    f"{ATTENTION}.k_layernorm.weight": Whole(f"{HF_ATTENTION}.k_norm.weight"),
    **gated_mlp(MLP, HF_MLP),
}
# transformers has turned these into `sliding_window` and `layer_types`.
WINDOW_SWITCHES = ("use_sliding_window", "max_window_layers", "sliding_window")

LLAMA = Family(settings=_llama, weights=DENSE)
MISTRAL = Family(settings=mistral, weights=DENSE)
QWEN2 = Family(settings=_qwen2, weights=DENSE, ignored=WINDOW_SWITCHES)
QWEN3 = Family(settings=_qwen3, weights=DENSE, ignored=WINDOW_SWITCHES)

"""Tiny hybrid models, each with its recurrent layers before and after attention."""

LINEAR = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}

HYBRIDS = {
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "qwen3_next": LINEAR,
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "n_groups": 2,
        "chunk_size": 16,
        "time_step_min": 0.02,  # High enough that the step is clamped.
    },
    "lfm2": CONV | {"conv_bias": True},
}
RELATIVES = {
    "lfm2_moe": CONV | {"num_dense_layers": 1},
    "granitemoehybrid": LINEAR | MAMBA | {"shared_intermediate_size": 24},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
}

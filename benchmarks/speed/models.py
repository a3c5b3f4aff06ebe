"""The model folder that both sides of a case load."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.workloads import MODEL, Workload

# Qwen3.5-0.8B at half its width and two thirds of its depth.
QWEN3_5 = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}


def write(workload: Workload, name: str | None, layers: int | None, folder: str) -> dict:
    """Write the workload's model, or else the one that is named, cut to its first `layers`."""
    tokenizer = AutoTokenizer.from_pretrained(name or MODEL)
    if workload.hybrid and not name:
        sizes = QWEN3_5 | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(_cut(AutoConfig.for_model("qwen3_5_text", **sizes), layers))
    else:
        config = _cut(AutoConfig.from_pretrained(name or MODEL), layers)
        model = AutoModelForCausalLM.from_pretrained(name or MODEL, config=config)
    if workload.turns > 1:
        from trl.chat_template_utils import qwen2_5_chat_template

        tokenizer.chat_template = qwen2_5_chat_template  # SmolLM2 has the same markers, but no tools.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def _cut(config, layers: int | None):
    if layers and layers < config.num_hidden_layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    return config

"""The sizes of Qwen3's models, as a config.json and nothing else."""

from transformers import Qwen3Config

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
SIZES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "32B": (5120, 25600, 64, 64, False),
}
COMMON = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}


def write_config(size, folder):
    Qwen3Config(**COMMON, **dict(zip(FIELDS, SIZES[size], strict=True)), dtype="bfloat16").save_pretrained(folder)
    return str(folder)

"""Configs of real models, and plans for them with no weights and no device."""

import torch
import transformers

from keelrl import LoraConfig, PolicyConfig
from keelrl.toolkit.hf import Pretrained
from keelrl.toolkit.memory import Capacity, MemoryPlan, ModelSizes
from keelrl.toolkit.worker import WorkerSetup
from keelrl_dtensor.footprint import footprint

GIB = 2**30
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {
    "0.6B": (1024, 3072, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "32B": (5120, 25600, 64, 64, False),
}


def qwen3(size, folder):
    sizes = dict(zip(_SIZES, QWEN3[size], strict=True))
    config = transformers.Qwen3Config(
        vocab_size=151936, num_key_value_heads=8, head_dim=128, max_position_embeddings=65536, **sizes
    )
    config.save_pretrained(folder / size)
    return str(folder / size)


def gpu_plan(model, gib, gpus=1, generator_weights=0, sizes=None, **keys):
    config = PolicyConfig(model, **keys)
    setup = WorkerSetup(config=config, pretrained=Pretrained.open(config))
    sizes = sizes or ModelSizes.of(setup.pretrained, LoraConfig())
    return MemoryPlan(
        config=config,
        sizes=sizes,
        footprint=footprint(setup, sizes, gpus, torch.bfloat16),
        capacity=Capacity(int(gib * GIB), int(0.9 * gib * GIB)),
        generator_weights=generator_weights,
        usual_tokens=4096,
        logits_per_chunk=1 << 27,
    )

"""Time a step of the few-shot workload on a random Qwen3.5 of about 100M parameters, with and without the fast path.

Usage: python -m benchmarks.hybrid [GSM8K_FILE]
"""

import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import with_keelrl
from benchmarks.speed.workloads import MODEL, WORKLOADS, rows_of
from keelrl_dtensor.model import hybrids

# Qwen3.5-0.8B at half its width and two thirds of its depth.
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_model(folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **SIZES
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    print(f"{model.num_parameters():,} parameters")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(gsm8k: str | None = None) -> None:
    workload = WORKLOADS["few-shot"]
    rows = rows_of(workload, gsm8k)
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        fast = with_keelrl.run(workload, rows, folder)
        print("fast path:", fast, flush=True)
        hybrids.ADAPTERS.clear()
        fallback = with_keelrl.run(workload, rows, folder)
        print("fallback:", fallback)
    print(f"The fast path is {fallback['seconds'] / fast['seconds']:.1f} times as fast.")


if __name__ == "__main__":
    main(*sys.argv[1:])

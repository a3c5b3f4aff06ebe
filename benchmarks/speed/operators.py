"""Show where a GRPO workload's time goes: `python -m benchmarks.speed.operators WORKLOAD [GSM8K_FILE]`."""

import sys
from collections import Counter
from unittest.mock import patch

import torch
from torch.profiler import profile, record_function

import keelrl
from benchmarks.speed.parts import prompts_of
from benchmarks.speed.with_keelrl import turn_onednn_off
from benchmarks.speed.workloads import MODEL, WORKLOADS, Inputs
from keelrl.toolkit.cpu import matmul

MATMULS = ("aten::mm", "few rows")
ATTENTION = ("flash_attention", "sampled_addmm", "embedding_bag", "segment_reduce")


def kind_of(event) -> str:
    """An operator that another one called counts with its caller."""
    while event:
        if event.name in MATMULS:
            return "weight matmuls"
        if any(mark in event.name for mark in ATTENTION):
            return "attention"
        event = event.cpu_parent
    return "other operators"


def profiled(phase: str, work):
    with patch.object(matmul, "_with_few_rows", record_function("few rows")(matmul._with_few_rows)), profile() as trace:
        result = work()
    seconds = Counter()
    for event in trace.events():
        seconds[kind_of(event)] += event.self_cpu_time_total / 1e6
    print(phase, {kind: round(total, 1) for kind, total in seconds.most_common()})
    return result


def main(name: str, gsm8k: str | None = None) -> None:
    turn_onednn_off()
    workload = WORKLOADS[name]
    prompts = keelrl.BatchedDataDict.from_sequences(prompts_of(name, Inputs(gsm8k=gsm8k)))
    prompts = prompts.repeat_interleave(workload.samples)
    lengths = {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.new_tokens * workload.exact_length}
    with keelrl.load_backend("dtensor").from_pretrained(MODEL, init_reference_model=False) as policy:
        output = profiled("sampling", lambda: policy.generate(prompts, **lengths))
        data = {"input_ids": output["output_ids"], "input_lengths": output["unpadded_sequence_lengths"]}
        data["token_mask"] = torch.arange(data["input_ids"].shape[1]) >= prompts["input_lengths"][:, None]
        profiled("training", lambda: policy.train(data, lambda logprobs, *_: (logprobs.mean(), {})))


if __name__ == "__main__":
    main(*sys.argv[1:])

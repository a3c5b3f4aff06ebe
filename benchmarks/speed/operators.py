"""Show where a GRPO workload's time goes: `python -m benchmarks.speed.operators WORKLOAD [GSM8K_FILE]`."""

import sys
from collections import Counter

import torch
from torch.profiler import profile

import keelrl
from benchmarks.speed.parts import prompts_of
from benchmarks.speed.workloads import MODEL, WORKLOADS, Inputs

KINDS = {"aten::mm": "weight matmuls", "mkldnn": "weight matmuls", "aten::bmm": "attention", "attention": "attention"}


def profiled(phase: str, work):
    with profile() as trace:
        result = work()
    seconds = Counter()
    for event in trace.key_averages():
        kind = next((kind for mark, kind in KINDS.items() if mark in event.key), "other operators")
        seconds[kind] += event.self_cpu_time_total / 1e6
    print(phase, {kind: round(total, 1) for kind, total in seconds.most_common()})
    return result


def main(name: str, gsm8k: str | None = None) -> None:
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

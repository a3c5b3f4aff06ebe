"""Compare `keelrl simulate` with the allocator's own count over a whole step."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.gpu_check import use_checkout

GROUP = 4


def counted_peaks(model: str, rows: int, prompt: int, response: int, **keys) -> dict[str, int]:
    """Take a GRPO step on this process's accelerator, skipping nothing, and return the peak of each phase."""
    import keelrl
    from keelrl import device

    accelerator, others, peaks = device.current_accelerator(), device.memory().allocated, {}

    def measured(phase, work):
        accelerator.reset_peak_memory()
        result = work()
        peaks[phase] = accelerator.peak_memory() - others
        return result

    def loss(logprobs, data, _rows, tokens):
        return -(logprobs * data["token_mask"]).sum() / tokens, {}

    with keelrl.load_backend("dtensor").from_pretrained(model, init_reference_model=False, **keys) as policy:
        ids = torch.randint(3, policy.pretrained.vocab_size, (rows // GROUP, prompt), generator=torch.Generator())
        prompts = keelrl.BatchedDataDict.from_sequences(ids.repeat_interleave(GROUP, 0))
        policy.train(keelrl.BatchedDataDict.from_sequences([[5, 6]]), loss)
        sampled = measured("sample", lambda: policy.generate(prompts, max_new_tokens=response, stop_token_ids=[]))
        policy.finish_generation()
        batch = {"input_ids": sampled["output_ids"], "input_lengths": sampled["unpadded_sequence_lengths"]}
        batch["token_mask"] = (torch.arange(prompt + response) >= prompt).float().repeat(rows, 1)
        measured("score", lambda: policy.get_scored_logprobs(batch))
        measured("train", lambda: policy.train(batch, loss))
    return peaks


def estimated_peaks(model: str, rows: int, prompt: int, response: int, memory: int, **keys) -> dict[str, int]:
    from keelrl import PolicyConfig
    from keelrl_simulate.job import Job
    from keelrl_simulate.rehearsal import rehearse

    sizes = {"rows": rows, "group": GROUP, "prompt_tokens": prompt, "new_tokens": response}
    report = rehearse(Job(config=PolicyConfig(model, **keys), memory=memory, **sizes))
    return {phase: sum(parts.values()) for phase, parts in report.phases.items()}


def matches_the_count(shape: dict, scratch: Path, rows: int, prompt: int, response: int) -> dict:
    """Without CUDA, the count is that of the simulated GPU with real numbers."""
    from keelrl import device
    from keelrl.testing import tiny_model

    job = (str(tiny_model("qwen3", scratch, **shape)), rows, prompt, response)
    # A process cannot use CUDA once it has known the simulated GPU.
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_start_simulating) as simulator:
        counted = counted_peaks(*job) if device.has_cuda() else simulator.submit(counted_peaks, *job).result()
        memory = device.memory().total if device.has_cuda() else 80 << 30
        estimated = simulator.submit(estimated_peaks, *job, memory).result()
    ratios = {phase: round(counted[phase] / estimated[phase], 3) for phase in counted}
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios.values()), f"counted {counted}, but estimated {estimated}"
    return {"counted_bytes": counted, "counted_over_estimated": ratios}


def _start_simulating() -> None:
    os.environ["KEELRL_DEVICE"] = "simulated"
    use_checkout()

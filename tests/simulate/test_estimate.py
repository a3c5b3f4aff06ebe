"""The estimate on shapes alone, against runs on real numbers and against torch's own profile."""

import gc
from itertools import accumulate

import pytest
from torch.profiler import ProfilerActivity, profile

import keelrl
from benchmarks.gpu_estimate import counted_peaks, estimated_peaks
from keelrl.testing.batches import MixedLoss, branching_batch
from keelrl_simulate import simulated_gpu

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check_estimate(model, memory, *sizes, **keys):
    with simulated_gpu(memory):
        counted = counted_peaks(str(model), *sizes, **keys)
    estimated = estimated_peaks(str(model), *sizes, memory, **keys)
    assert {phase: estimated[phase] for phase in counted} == pytest.approx(counted, rel=0.05)


def test_the_largest_micro_batch_and_the_first_tokens_give_the_whole_steps_peaks(tiny):
    model = tiny("qwen3", hidden_size=64, intermediate_size=256)
    check_estimate(model, 1 << 30, 12, 40, 30, max_tokens_per_micro_batch=120)


@pytest.mark.acceptance
def test_smollm2_on_shapes_peaks_as_on_numbers():
    check_estimate(SMOL, 80 << 30, 8, 256, 48)


def profiled_peak(run):
    """The most bytes that the CPU's allocator held at once, of those that it gave out during `run`."""
    gc.collect()  # Or the blocks of an earlier profile are freed during this one, and subtracted.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("tiny", "float32"),
        *(pytest.param(SMOL, name, marks=pytest.mark.acceptance) for name in ("float32", "bfloat16")),
    ],
)
def test_the_count_of_bytes_is_that_of_torchs_profiler(tiny, model, precision):
    model = tiny("qwen3", hidden_size=256, intermediate_size=512) if model == "tiny" else model

    def two_steps():
        backend = keelrl.load_backend("dtensor")
        with backend.from_pretrained(model, precision=precision, init_reference_model=False) as policy:
            for _ in range(2):
                policy.train(branching_batch(101, prefix=100), MixedLoss())

    with simulated_gpu() as gpu:
        expected = profiled_peak(two_steps)
    assert gpu.ledger.peak == pytest.approx(expected, rel=0.1)

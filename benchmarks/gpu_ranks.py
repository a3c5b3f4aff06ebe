"""The cases of `make gpu-check` that take a rank on every GPU, under torchrun. Many share a launch, which is slow."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu_check import ROOT, timed, use_checkout

TENSOR, CONTEXT = {"parallel": {"tensor": 2}}, {"parallel": {"context": 2}}
LAYOUTS = {
    "dtensor": {"data": ("qwen3", {}), "tensor": ("qwen3", TENSOR), "context": ("qwen3", CONTEXT)},
    "megatron": {
        "data": ("qwen3", {}),
        "tensor": ("qwen3", TENSOR),
        "context": ("qwen3", CONTEXT),
        "pipeline": ("qwen3", {"parallel": {"pipeline": 2}}),
        "expert": ("qwen3_moe", {"parallel": {"expert": 2}}),
    },
}
_SECONDS_PER_CASE = 300


def layout_cases(backends: Sequence[str], precisions: Sequence[str]) -> list[str]:
    return [f"{backend} {name} {each}" for backend in backends for name in LAYOUTS[backend] for each in precisions]


def run(cases: list[str], ranks: int) -> Iterator[tuple[str, dict]]:
    """Yield each case's outcome. A failure ends its launch, since peers may be waiting, and the rest get another."""
    while cases:
        with tempfile.TemporaryDirectory() as scratch:
            launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
            command = [sys.executable, "-m", *launcher, "-m", __name__, scratch, *cases]
            environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)
            launch = subprocess.run(command, cwd=ROOT, env=environment, text=True, stderr=subprocess.PIPE, check=False)
            while cases and (outcome := Path(scratch, f"{cases[0]}.json")).exists():
                yield cases.pop(0), json.loads(outcome.read_text())
        if cases:
            yield cases.pop(0), {"passed": False, "error": launch.stderr[-8000:]}


def check_layout(backend: str, layout: str, precision: str, scratch: Path) -> None:
    """Compare logprobs, gradients and samples with those of plain transformers on one rank."""
    import torch.distributed as dist

    import keelrl
    from keelrl.testing import PolicyConformance, tiny_model

    architecture, keys = LAYOUTS[backend][layout]
    with keelrl.TorchrunCluster() as cluster:
        # Rounding in bfloat16 would send some tokens to other experts, so each token takes them all.
        model = tiny_model(
            architecture, scratch / "model", **({"num_experts_per_tok": 4} if layout == "expert" else {})
        )
        dist.barrier()
        keys = keys | {"precision": precision, "worker_timeout_seconds": _SECONDS_PER_CASE}
        PolicyConformance(keelrl.load_backend(backend), model, scratch, cluster, **keys).check_numbers()


def main(scratch: Path, cases: Sequence[str]) -> None:
    use_checkout()
    from keelrl.distributed import DistributedInitConfig, get_rank_safe, torch_distributed_init

    torch_distributed_init(DistributedInitConfig(distributed_timeout_minutes=_SECONDS_PER_CASE / 60))
    for case in cases:
        outcome = timed(check_layout, *case.split(), scratch / case)
        sys.modules["torch.distributed"].barrier()
        if get_rank_safe() == 0:
            (scratch / f"{case}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

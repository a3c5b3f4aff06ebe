"""The one place that chooses between CPU and CUDA."""

import ctypes
import platform

import torch

_selected: int | None = None


def has_cuda() -> bool:
    return torch.cuda.is_available()


def default_device() -> torch.device:
    """Return this process's GPU, or the CPU where there is none."""
    if _selected is not None:  # torch's current device belongs to a thread, and a new thread starts on GPU 0.
        torch.cuda.set_device(_selected)
    return torch.device("cuda", torch.cuda.current_device()) if has_cuda() else torch.device("cpu")


def device_name() -> str:
    return torch.cuda.get_device_name() if has_cuda() else "cpu"


def select_device(local_rank: int) -> torch.device:
    """Make the GPU of `local_rank` current. A process that sees a single GPU takes that one."""
    global _selected
    if has_cuda():
        _selected = local_rank % torch.cuda.device_count()
    return default_device()


def collective_backend() -> str:
    return "nccl" if has_cuda() else "gloo"


def compute_dtype(precision: str | None) -> torch.dtype:
    """Return the type that `PolicyConfig.precision` stands for on this machine."""
    default = "bfloat16" if has_cuda() else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision or default]


def default_micro_batch_tokens() -> int:
    """Return enough tokens for matmuls to run near their peak. More would only cost memory."""
    return 4096 if has_cuda() else 1024


def logits_per_chunk() -> int:
    """Return how many logits may exist at once."""
    return 1 << 27 if has_cuda() else 1 << 25


def decode_steps_between_syncs() -> int:
    """Return how many tokens a sampler draws before it looks for finished rows, which stalls a GPU."""
    return 8 if has_cuda() else 1


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in host memory, pinned if it may have to travel back to a GPU."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor.detach())


def synchronize() -> None:
    """Wait for queued device work, as before timing it or handing its memory to another process."""
    if has_cuda():
        torch.cuda.synchronize(default_device())


def release_cached_memory() -> None:
    if has_cuda():
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

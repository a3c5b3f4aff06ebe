"""CUDA IPC handles as JSON. In torch 2.11 to 2.13 the only public way to pass one on is to pickle it.

Those versions also give each export an unsigned counter that starts at 1, which every importer lowers, and free the
memory only at exactly 0: never, if there are no importers, several, or one that is killed. So the exporter lowers it
itself and importers do not learn its name. The memory then lasts as long as the exporter's tensor.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_NO_COUNTER = b"/keelrl-no-counter", 0  # torch passes over a counter that it cannot open.
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_allocator_lock = threading.Lock()


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Allocate plain CUDA memory. Sharing an expandable segment is slow, and needs a call that containers may ban.

    The whole text of the settings is written back, since torch resets every option that it leaves out.
    """
    with _allocator_lock:
        settings = _allocator_settings()
        if not _EXPANDABLE.search(settings):
            yield
            return
        torch._C._accelerator_setAllocatorSettings(_EXPANDABLE.sub("expandable_segments:False", settings))
        try:
            yield
        finally:
            torch._C._accelerator_setAllocatorSettings(settings)


def _allocator_settings() -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def export_cuda(data: Tensor) -> list[Any]:
    _, memory, size, offset, counter, slot, event, wait = data.untyped_storage()._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter, slot)
    return [memory.hex(), size, offset, event.hex(), wait]


def import_cuda(fields: list[Any], device_index: int) -> Tensor:
    memory, size, offset, event, wait = fields
    torch.cuda.init()
    storage = torch.UntypedStorage._new_shared_cuda(
        device_index, bytes.fromhex(memory), size, offset, *_NO_COUNTER, bytes.fromhex(event), wait
    )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

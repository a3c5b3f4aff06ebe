"""A case of `make gpu-check` whose ranks import this module, which therefore does without transformers."""

from functools import partial
from pathlib import Path

from benchmarks.gpu_check import use_checkout
from keelrl import device
from keelrl.testing.transport_rig import Rig
from keelrl.testing.transport_samples import BUCKET_SIZE, assorted, fingerprints


def crosses_devices(transport: str, ranks: int, _scratch: Path) -> None:
    """Half of the GPUs send awkward tensors to the others, twice, from buckets in their own memory."""
    with Rig(ranks // 2, ranks - ranks // 2) as rig:
        rig.everywhere(_use_checkout)
        rig.build(transport, {"bucket_size": BUCKET_SIZE})
        for weights in (partial(assorted, 1), partial(assorted, 1, nudge=True)):
            assert rig.refit(weights) == [fingerprints(weights())] * len(rig.receivers)
        assert all(rig.everywhere(_buckets_are_on_own_device))


def _use_checkout(_state) -> None:
    use_checkout()


def _buckets_are_on_own_device(state) -> bool:
    engine = getattr(state.engine, "_inner", state.engine)
    return all(each == device.default_device() for each in [engine.device, *(part.device for part in engine._buckets)])

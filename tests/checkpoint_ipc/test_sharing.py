import gc
from pathlib import Path

import pytest
import torch

from keelrl import ConfigError, RefitError
from keelrl.testing.transport_rig import Rig
from keelrl.testing.transport_samples import assorted, fingerprints, layers
from keelrl_checkpoint_ipc import IpcEngine
from keelrl_checkpoint_ipc.compat import without_expandable_segments
from tests.transport.worlds import connect, move_sender_to_another_host, new_engine, refit, world


def open_and_describe(_state, handles):
    return IpcEngine.device_uuid(), fingerprints(IpcEngine.open_shared(handles).items())


def segments_mapped():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:keelrl")


@pytest.mark.slow
def test_another_process_opens_handles_until_they_are_replaced():
    engine = IpcEngine(1, device="cpu")
    handles = engine.share(dict(assorted(1)))
    with Rig(0, 1) as rig:
        expected = IpcEngine.device_uuid(), fingerprints(assorted(1))
        assert rig.receivers[0].call(open_and_describe, handles) == expected
        engine.share(dict(assorted(2)))
        with pytest.raises(RefitError, match="Cannot open the shared memory"):
            rig.receivers[0].call(open_and_describe, handles)
    engine.finalize()


def test_shared_tensors_are_a_snapshot_that_this_process_can_open_too():
    engine, weight = IpcEngine(1), torch.ones(3)
    handles = engine.share({"weight": weight})
    weight.zero_()
    assert IpcEngine.open_shared(handles)["weight"].tolist() == [1, 1, 1]
    assert engine.share({}) == {}
    engine.finalize()


@pytest.mark.parametrize(("release_after_refit", "kept"), [(False, 2), (True, 0)])
def test_buckets_are_freed_by_finalize_or_on_request_after_each_refit(release_after_refit, kept):
    before = segments_mapped()
    with world("ipc", device="cpu", release_after_refit=release_after_refit) as (sender, receiver):
        refit(sender, [receiver], layers(1))
        assert segments_mapped() == before + kept
    assert segments_mapped() == before


def test_a_peer_on_another_machine_gets_a_pointer_to_other_transports():
    engines = [new_engine("ipc"), new_engine("ipc")]

    def move_receiver(metadata):
        return move_sender_to_another_host(metadata[::-1])[::-1]

    with pytest.raises(ConfigError, match="'collective' or 'nixl'"):
        connect(engines, edit_metadata=move_receiver)
    for engine in engines:
        engine.finalize()


def test_buckets_are_allocated_outside_expandable_segments_and_the_settings_come_back():
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    write("max_split_size_mb:512,expandable_segments:True")
    try:
        with without_expandable_segments():
            assert read() == "max_split_size_mb:512,expandable_segments:False"
        assert read() == "max_split_size_mb:512,expandable_segments:True"
    finally:
        write("expandable_segments:False")

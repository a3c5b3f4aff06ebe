"""Three policy ranks and four rollout ranks, each in a process of its own, rearranged from test to test."""

import asyncio
import itertools
import re
import threading
import time
from pathlib import Path

import pytest
import torch

import keelrl
from keelrl import RefitError
from keelrl.cluster import WorkerGroup
from keelrl.refit.synchronizer import Synchronizer
from keelrl.toolkit.clusters import hosting
from keelrl.toolkit.threads import start_thread
from tests.core.refit_toys import SHAPES, ToyPolicy, ToyRollout, generation_config, layout, value

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def groups():
    with keelrl.RayVirtualCluster([4]) as cluster:
        policy = cluster.start_workers(ToyPolicy, name_prefix="policy", bundles=[0, 1, 2])
        yield policy, cluster.start_workers(ToyRollout, name_prefix="rollout")


@pytest.mark.parametrize(
    ("transport", "held", "needed", "replica_size", "dtype"),
    [
        ("ipc", "rows", "whole", 1, torch.bfloat16),
        ("ipc", "tensor", "tensor", 2, torch.float32),
        ("ipc", "whole", "stages", 2, torch.float32),
        ("collective", "stages", "tensor", 4, torch.bfloat16),
        ("delta", "tensor", "stages", 2, torch.bfloat16),
        ("nixl", "rows", "tensor", 2, torch.float32),
        ("nixl", "tensor", "whole", 1, torch.bfloat16),
    ],
)
def test_any_layout_reaches_any_other(groups, transport, held, needed, replica_size, dtype):
    policy, rollout = groups
    policy.call("arrange", style=held)
    rollout.call("arrange", style=needed, dtype=dtype, replica_size=replica_size)
    synchronizer = Synchronizer(policy, rollout, generation_config(transport, bucket_size=8192, checksums=True))
    for version in (1, 2):
        policy.call("become", version=version)
        report = synchronizer.refit({})
        assert rollout.call("differences", version=version) == [[]] * 4
    synchronizer.disconnect()
    assert list(report.bytes_loaded) == rollout.call("held_bytes")
    assert sum(report.staged_bytes_sent) + sum(report.direct_bytes) == sum(report.bytes_loaded)
    assert all(report.direct_bytes) == (transport == "nixl")
    assert sum(map(bool, report.staged_bytes_sent)) >= 2


def record_operations(worker):
    """Begin to note the thread and the channel of each broadcast, or else end that and return the notes."""
    from keelrl_checkpoint_collective.groups import Group

    async def broadcast(group, data):
        (index,) = [index for index, engine in worker._refit_endpoint.engines.items() if group in engine._groups]
        worker.operations.append((threading.current_thread().name, index))
        await Group.unrecorded(group, data)

    if hasattr(worker, "operations"):
        Group.broadcast = Group.unrecorded
        return threading.current_thread().name, vars(worker).pop("operations")
    worker.operations, Group.unrecorded, Group.broadcast = [], Group.broadcast, broadcast
    return None


def test_collective_has_one_thread_and_one_order_on_every_rank(groups):
    policy, rollout = groups
    policy.call("arrange", style="rows")
    rollout.call("arrange", style="tensor", replica_size=2)
    for group in groups:
        group.call(record_operations)
    synchronizer = Synchronizer(policy, rollout, generation_config("collective", bucket_size=2048))
    synchronizer.refit({})
    orders = []
    for own_thread, operations in [record for group in groups for record in group.call(record_operations)]:
        assert {thread for thread, _ in operations} == {own_thread}
        orders.append([channel for _, channel in operations])
    synchronizer.disconnect()
    assert any(order != sorted(order) for order in orders)  # Channels do take turns.
    for first, second in itertools.combinations(orders, 2):
        assert [each for each in first if each in second] == [each for each in second if each in first]


def move_to_machine(worker, machines):
    """Have the ranks believe that they are on several machines, or again on this one."""
    from keelrl.refit import calls
    from keelrl.toolkit.transport import hosts, links, sockets

    for module in (calls, links, sockets):
        module.machine_id = (lambda: machines[worker.rank]) if machines else hosts.machine_id


def channels_of(worker):
    return [(each.sender, each.receivers, each.bucket_size) for each in worker._refit_endpoint.channels.values()]


class FirstRanks(WorkerGroup):
    """Some ranks of a group that uses no collectives, which spares starting another."""

    def __init__(self, group, size):
        self.group, self.size = group, size

    def submit(self, method, kwargs_per_rank, timeout=None):
        def call(worker, kwargs):
            return None if kwargs is None else hosting.invoke(worker, method, kwargs)

        arguments = [*kwargs_per_rank, *[None] * (self.group.size - self.size)]
        results = self.group.submit(call, [{"kwargs": each} for each in arguments], timeout)
        return start_thread(lambda: results.result()[: self.size], "test")

    def shutdown(self):
        pass


@pytest.mark.parametrize("machines", ["aaa", "aab"])
def test_a_colocated_rank_is_handed_everything_by_its_neighbour_in_full_buckets(groups, machines):
    policy, rollout = groups[0], FirstRanks(groups[1], 3)
    policy.call("arrange", style="rows")
    policy.call("become", version=6)
    rollout.call("arrange", style="tensor", dtype=torch.bfloat16, replica_size=3)
    try:
        for group in (policy, rollout):
            group.call(move_to_machine, machines=machines)
        synchronizer = Synchronizer(policy, rollout, generation_config(None, bucket_size=4096), colocated=True)
        assert synchronizer.refit({}).transport == "ipc"
        assert rollout.call(channels_of) == [[(rank, (rank,), 4096)] for rank in range(3)]
        assert rollout.call("differences", version=6) == [[]] * 3
        synchronizer.disconnect()
    finally:
        for group in (policy, rollout):
            group.call(move_to_machine, machines="")


def stall(worker):
    def load_weight(name, tensor):
        del worker.load_weight
        time.sleep(7)  # Over twice the timeout, which a whole transfer may take.

    if worker.rank == 1:
        worker.load_weight = load_weight


@pytest.mark.parametrize("transport", ["ipc", "collective"])
def test_one_stalled_receiver_is_named_and_leaves_both_groups_in_step(groups, transport):
    policy, rollout = groups
    policy.call("arrange", style="rows")
    rollout.call("arrange", style="tensor")
    rollout.call(stall)
    with pytest.raises(RefitError, match="rollout rank 1"):
        Synchronizer(policy, rollout, generation_config(transport, bucket_size=512, timeout_seconds=3)).refit({})
    policy.call("become", version=5)
    synchronizer = Synchronizer(policy, rollout, generation_config("ipc"))
    synchronizer.refit({})
    assert rollout.call("differences", version=5) == [[]] * 4
    synchronizer.disconnect()


def send_to_own_destination(worker, sliced):
    class Recorder:
        def get_target_weight_layout(self):
            return layout("tensor", worker.rank, 3) if sliced else None

        async def send_weights(self, weights):
            self.sent = dict(weights)

    worker.checkpoint_engine = recorder = Recorder()
    asyncio.run(worker.send_weights_via_checkpoint_engine())
    worker.checkpoint_engine = None
    return recorder.sent


@pytest.mark.parametrize("sliced", [False, True])
def test_the_single_engine_iterator_gathers_each_rank_its_layout(groups, sliced):
    policy, _ = groups
    policy.call("arrange", style="rows")
    policy.call("become", version=4)
    sent = policy.call(send_to_own_destination, sliced=sliced)
    for rank, tensors in enumerate(sent):
        boxes = layout("tensor" if sliced else "whole", rank, 3)
        torch.testing.assert_close(
            tensors, {name: value(name, 4)[box.slices()] for name, box in boxes.items()}, rtol=0, atol=0
        )
        assert sliced or list(tensors) == list(SHAPES)


def grow(worker, style, **how):
    SHAPES.update({f"model.large.{index}.row": (1024, 1024) for index in range(32)})
    worker.arrange(style, **how)


def shrink(_worker):
    for name in [name for name in SHAPES if "large" in name]:
        del SHAPES[name]


def kibibytes(_worker, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def test_extra_memory_is_two_buckets_and_the_largest_tensor_and_not_the_model(groups):
    policy, rollout = groups
    bucket, largest, interpreter = 1 << 20, 2 << 20, 5 << 20  # Against 64 MiB of weights.
    config = generation_config("ipc", bucket_size=bucket)
    policy.call("arrange", style="rows")
    rollout.call("arrange", style="whole", dtype=torch.bfloat16)
    Synchronizer(policy, rollout, config).refit({})  # For its imports.
    policy.call(grow, style="rows")
    rollout.call(grow, style="whole", dtype=torch.bfloat16)
    try:
        for group in groups:
            group.call(lambda _: Path("/proc/self/clear_refs").write_text("5"))  # Forgets the peak.
        before = [size for group in groups for size in group.call(kibibytes, field="VmRSS")]
        report = Synchronizer(policy, rollout, config).refit({})
        peaks = [size for group in groups for size in group.call(kibibytes, field="VmHWM")]
    finally:
        for group in groups:
            group.call(shrink)
    assert min(report.bytes_loaded) > 64 << 20
    assert max(peak - size for peak, size in zip(peaks, before, strict=True)) << 10 < 2 * bucket + largest + interpreter

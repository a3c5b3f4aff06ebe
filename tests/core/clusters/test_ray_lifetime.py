"""Drivers in processes of their own, so that they can be signalled, killed, or given another Ray."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.core.clusters.toys import survivors

pytestmark = pytest.mark.slow

DRIVER = """
    import signal, subprocess, sys
    from multiprocessing import shared_memory
    import ray
    from keelrl import RayVirtualCluster
    from tests.core.clusters.toys import Plain

    def litter(worker):
        worker.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        worker.memory = shared_memory.SharedMemory(create=True, size=4096)
        return worker.memory.name

    caught = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: caught.append(number))
    workers = RayVirtualCluster([1]).start_workers(Plain, name_prefix="toy")
    print("ready", workers.call(litter)[0], ray.get_runtime_context().worker.node.temp_dir, flush=True)
    sys.stdin.readline()
    print("after", workers.call("remember", item="saved", delay=0.5), *sorted(caught), flush=True)
"""


def read(driver, word):
    return next(line for line in driver.stdout if line.startswith(word)).split()[1:]


def start(launch):
    driver = launch(DRIVER)
    memory, folder = read(driver, "ready")
    assert Path(folder).exists()
    return driver, psutil.Process(driver.pid).children(recursive=True), [Path("/dev/shm", memory), Path(folder)]


def test_signals_to_the_process_group_spare_the_workers_and_an_exit_leaves_nothing(launch):
    driver, family, files = start(launch)
    os.killpg(driver.pid, signal.SIGINT)
    os.killpg(driver.pid, signal.SIGTERM)
    driver.stdin.close()
    assert read(driver, "after") == ["[['saved']]", "2", "15"]
    assert driver.wait(60) == 0
    assert not survivors(family)
    assert not [path for path in files if path.exists()]


def test_a_killed_driver_leaves_nothing(launch):
    driver, family, files = start(launch)
    os.killpg(driver.pid, signal.SIGKILL)
    assert not survivors(family, seconds=10)
    assert not [path for path in files if path.exists()]


def test_several_nodes_joined_by_address(launch):
    driver = launch("""
        import os, pytest, ray, socket
        from keelrl import ConfigError, RayVirtualCluster, WorkerError
        from keelrl.toolkit.clusters.hosting import WithEnvironment
        from tests.core.clusters.machines import several_machines
        from tests.core.clusters.toys import Plain

        def place(worker):
            return ray.get_runtime_context().get_node_id(), *worker.variables(["LOCAL_RANK", "CUDA_VISIBLE_DEVICES"])

        with socket.socket() as silent:
            silent.bind(("127.0.0.1", 0))
            for address, why in [(f"127.0.0.1:{silent.getsockname()[1]}", "refused"), ("6379", "host:port")]:
                with pytest.raises(ConfigError, match=why):
                    RayVirtualCluster([1], address).start_workers(Plain, name_prefix="lost")
        with (
            several_machines(1, 2) as (machines, (small, large)),
            RayVirtualCluster([2, 1], address=machines.address) as cluster,
        ):
            policy = cluster.start_workers(Plain, name_prefix="policy")
            places = policy.call(place)
            assert [node for node, _, _ in places] == [large.node_id, large.node_id, small.node_id], places
            assert [local_rank for _, local_rank, _ in places] == ["0", "1", "0"], places
            assert len({(node, gpu) for node, _, gpu in places}) == 3, places
            make = WithEnvironment(Plain, {"QUEUES": "1", "HOME": "lost"})
            generator = cluster.start_workers(make, name_prefix="generator", bundles=[1])
            assert generator.call("variables", names=["QUEUES", "HOME"]) == [["1", os.environ["HOME"]]]
            assert generator.call(place)[0][::2] == places[1][::2]

            with pytest.raises(ConfigError, match=r"room for \\[2, 1\\]. A bundle takes one GPU"):
                RayVirtualCluster([2, 2]).start_workers(Plain, name_prefix="large")
            with pytest.raises(ConfigError, match="not free within 1 s: other work leaves .* 0 GPU"):
                RayVirtualCluster([1], wait_seconds=1).start_workers(Plain, name_prefix="late")

            waiting = policy.submit("remember", [{"item": 0, "delay": 600}] * 3)
            machines.remove_node(large, allow_graceful=False)
            error = waiting.exception(10)
            assert isinstance(error, WorkerError) and error.rank in (0, 1), error
        assert not ray.is_initialized()
        print("passed", flush=True)
    """)
    assert read(driver, "passed") == []
    assert driver.wait(60) == 0


def test_a_worker_takes_its_bundles_gpu_when_ray_leaves_all_visible(launch):
    driver = launch("""
        import os
        os.environ |= {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "6,4"}
        import ray
        from keelrl import RayVirtualCluster
        from tests.core.clusters.machines import several_machines
        from tests.core.clusters.toys import Plain

        with several_machines(2) as (machines, _):
            clusters = [RayVirtualCluster([1], address=machines.address) for _ in range(2)]
            groups = [cluster.start_workers(Plain, name_prefix="alone") for cluster in clusters]
            found = [group.call(lambda _: (os.environ["LOCAL_RANK"], *ray.get_gpu_ids()))[0] for group in groups]
            assert sorted(found) == [("0", "6"), ("1", "4")], found
            for cluster in clusters:
                cluster.shutdown()
        print("passed", flush=True)
    """)
    assert read(driver, "passed") == []
    assert driver.wait(60) == 0


@pytest.mark.acceptance
def test_a_policy_conforms_on_two_nodes_and_restarts_on_a_spare_one(launch, tiny):
    driver = launch(f"""
        import keelrl, ray
        from keelrl.testing import check_policy
        from tests.core.clusters.machines import several_machines
        from tests.core.clusters.toys import Plain

        def nodes_of(cluster):
            workers = cluster.start_workers(Plain, name_prefix="toy")
            return set(workers.call(lambda _worker: ray.get_runtime_context().get_node_id()))

        with (
            several_machines(0, 0, 0) as (machines, nodes),
            keelrl.RayVirtualCluster([1, 1], address=machines.address) as cluster,
        ):
            used = nodes_of(cluster)
            lost = next(node for node in nodes[1:] if node.node_id in used)
            machines.remove_node(lost)
            assert nodes_of(cluster) == {{node.node_id for node in nodes if node is not lost}}
            check_policy(keelrl.load_backend("dtensor"), {str(tiny("qwen3"))!r}, "scratch", cluster)
        print("passed", flush=True)
    """)
    assert read(driver, "passed") == []

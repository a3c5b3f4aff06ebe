"""Each rank's weights and optimizer state under FSDP, against one process's. Linux, on CPU.

python benchmarks/sharded_memory.py [MODEL] [RANKS]
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import keelrl
from keelrl.toolkit import checkpoint
from keelrl.toolkit.parallel.shards import MOMENTS

MB = 1e6


def private_bytes():
    """Return this process's resident memory, less mapped files, which the kernel takes back at will."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


class PeakWatch(threading.Thread):
    def __init__(self):
        super().__init__(name="peak-watch", daemon=True)
        self.lock = threading.Lock()
        self.start_bytes = self.peak = private_bytes()

    def run(self):
        while True:
            with self.lock:
                self.peak = max(self.peak, private_bytes())
            time.sleep(0.002)

    def rise(self):
        """Return how far memory rose at its peak since the last call, or since the worker started."""
        with self.lock:
            found = max(self.peak, private_bytes()) - self.start_bytes
            self.start_bytes = self.peak = private_bytes()
        return found


class WatchEveryWorker:
    @keelrl.hookimpl
    def keelrl_worker_started(self, config):
        watch, load = PeakWatch(), checkpoint.load_pretrained

        def load_and_note(*arguments):
            load(*arguments)
            watch.loading = watch.rise()

        checkpoint.load_pretrained = load_and_note
        watch.start()


def watch():
    return next(thread for thread in threading.enumerate() if thread.name == "peak-watch")


def rise(_worker):
    return watch().rise()


def held(worker):
    """Return the size of the allocations behind the weights, and behind the moments."""

    def allocated(shards):
        storages = [shard.data.untyped_storage() for shard in shards]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    return allocated(worker.weight_shards()), sum(allocated(worker.moment_shards(moment)) for moment in MOMENTS)


def loss(logprobs, data, _rows, tokens):
    return -(logprobs * data["token_mask"]).sum() / tokens, {}


def measure(model, ranks):
    """Return each figure on the rank where it is largest."""
    data = {"input_ids": torch.arange(3, 67).reshape(4, 16), "input_lengths": torch.full((4,), 16)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        keelrl.RayVirtualCluster([ranks], use_gpus=False) as cluster,
        keelrl.load_backend("dtensor").from_pretrained(model, cluster, init_reference_model=False) as policy,
    ):
        loading = max(policy.workers.call(lambda _worker: watch().loading))
        forward = max(policy.workers.call(rise))
        policy.train(data, loss)
        weights, moments = map(max, zip(*policy.workers.call(held), strict=True))
        policy.workers.call(rise)
        policy.save_checkpoint(f"{scratch}/checkpoint", f"{scratch}/checkpoint")
        saving = max(policy.workers.call(rise))
        policy.export_hf(f"{scratch}/export")
        exporting = max(policy.workers.call(rise))
    return {
        "weights": weights,
        "optimizer state": moments,
        "peak rise while loading": loading,
        "peak rise in the first pass": forward,
        "peak rise while saving": saving,
        "peak rise while exporting": exporting,
    }


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", ranks="2"):
    keelrl.register(WatchEveryWorker())
    alone, sharded = measure(model, 1), measure(model, int(ranks))
    print(f"{'MB':28}{'1 rank':>8}{f'each of {ranks}':>12}{'ratio':>8}")
    for name in alone:
        ratio = f"{sharded[name] / alone[name]:.2f}" if alone[name] > alone["weights"] / 10 else ""
        print(f"{name:28}{alone[name] / MB:8.0f}{sharded[name] / MB:12.0f}{ratio:>8}")


if __name__ == "__main__":
    main(*sys.argv[1:])

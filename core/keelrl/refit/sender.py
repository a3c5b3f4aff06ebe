"""A policy rank's side of a refit."""

import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from keelrl import device
from keelrl.checkpoint_engine import CheckpointEngine
from keelrl.errors import RefitError
from keelrl.refit.endpoint import Endpoint, Failure, Receipt, Transport, checksum
from keelrl.refit.gather import Gatherer
from keelrl.refit.manifest import Holding
from keelrl.refit.plan import Channel, SenderPlan, SendTask, shard_key
from keelrl.toolkit.parallel.shards import Shard


class Abandoned(RefitError):
    """Ends a sequence early, in a way that an engine cannot take for its proper end."""


class Feed:
    """Hands tensors, one at a time, to an engine that iterates in another thread."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[tuple[str, Tensor] | Abandoned | None] = queue.SimpleQueue()
        self._taken = threading.Semaphore(0)
        self._stopped = False

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        while (item := self._items.get()) is not None:
            if isinstance(item, Abandoned):
                raise item
            yield item
            self._taken.release()

    def put(self, name: str, tensor: Tensor, timeout: float) -> bool:
        """Return true once the engine has asked for the next tensor, and so is done with this one."""
        self._items.put((name, tensor))
        return self._taken.acquire(timeout=timeout) and not self._stopped

    def end(self, whole: bool) -> None:
        self._items.put(None if whole else Abandoned("The sender gave up this refit."))

    def engine_stopped(self, _future: object) -> None:
        self._stopped = True
        self._taken.release()


class Sender(Endpoint):
    """Gathers the boxes that the plan gives this rank, and feeds them to its engines."""

    def __init__(self, rank: int, transport: Transport, plan: SenderPlan, holdings: Sequence[Holding]) -> None:
        super().__init__(rank, transport, plan.channels)
        self.plan, self.holdings = plan, holdings
        self._exposed: dict[str, Tensor] = {}
        self._addresses: list[int] = []

    def join(self, engine: CheckpointEngine, channel: Channel, **group: Any) -> None:
        engine.init_policy_process_group(worker_rank=0, **group)

    def peers(self, channel: Channel) -> str:
        return " and ".join(f"rollout rank {rank}" for rank in channel.receivers)

    def expose(self, live_shards: Iterable[Shard]) -> Any:
        """Let receivers read this rank's shards in place. Return None if the last exposure still holds."""
        wanted = {shard_key(name, cell.shard) for name, cell in self.plan.exposed}
        shards = {key: shard.data for shard in live_shards if (key := shard_key(shard.name, shard.box)) in wanted}
        addresses = [tensor.data_ptr() for tensor in shards.values()]
        device.synchronize()
        if addresses == self._addresses:
            return None
        self._exposed, self._addresses = shards, addresses
        return self.direct.expose(shards)

    def release_direct(self) -> None:
        super().release_direct()
        self._exposed, self._addresses = {}, []

    def send(self, shards: Iterable[Shard]) -> Receipt | Failure:
        """Send one version. If a transport fails, go on gathering, since other policy ranks wait for this one."""
        receipt = Receipt()
        feeds = {index: Feed() for index in self.channels}
        for index, future in self.start(lambda index: self.engines[index].send_weights(feeds[index])).items():
            future.add_done_callback(feeds[index].engine_stopped)
        stuck: int | None = None
        whole = False
        try:
            for task, box in Gatherer(self.rank, self.plan, self.holdings, shards).boxes(reuse=True):
                if stuck is None and not self._feed(feeds[task.channel], task, box, receipt):
                    stuck = task.channel
            whole = stuck is None
        finally:
            for feed in feeds.values():
                feed.end(whole)
        errors = [error for error in self.finish() if not isinstance(error, Abandoned)]
        if stuck is not None:
            errors.append(self.overdue(stuck))
        if errors:
            return Failure.of(errors[0])
        if self.config.checksums:
            for name, cell in self.plan.exposed:
                shard = self._exposed[shard_key(name, cell.shard)]
                receipt.checksums[name, cell.box] = checksum(shard[cell.box.slices(cell.shard)])
        return receipt

    def _feed(self, feed: Feed, task: SendTask, box: Tensor, receipt: Receipt) -> bool:
        transfer = task.transfer
        for key, part in self.channels[task.channel].parts(transfer).items():
            tensor = box[part.slices(transfer.box)]
            if self.config.checksums:
                receipt.checksums[transfer.name, part] = checksum(tensor)
            if not feed.put(key, tensor, self.seconds_left()):
                return False
        receipt.payload_bytes += transfer.nbytes * len(self.channels[task.channel].receivers)
        return True

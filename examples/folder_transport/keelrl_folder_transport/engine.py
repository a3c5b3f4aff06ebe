"""Each tensor travels as one file, through a folder that every rank can see."""

import itertools
import json
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from keelrl import CheckpointEngine
from keelrl.toolkit.transport import as_bytes, from_bytes, poll


class FolderEngine(CheckpointEngine):
    """Senders take turns. Each writes to a folder of its own, where receivers also leave their receipts."""

    def __init__(self, bucket_size: int, folder: str | None = None) -> None:
        super().__init__(bucket_size)
        self.outbox = Path(folder or tempfile.gettempdir()).resolve() / f"keelrl-refit-{uuid.uuid4().hex}"
        self.refits = itertools.count()

    def prepare(self) -> Path:
        self.outbox.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.outbox

    def init_policy_process_group(self, *, worker_rank: int, **world: Any) -> None:
        self._join(worker_rank, **world)

    def init_rollout_process_group(self, *, rollout_rank: int, **world: Any) -> None:
        self._join(rollout_rank, **world)

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        refit, count = self.outbox / str(next(self.refits)), 0
        refit.mkdir()
        for count, (name, tensor) in enumerate(weights, start=1):
            if count % len(self.outboxes) == self.rank:
                np.save(refit / f"{count}.npy", as_bytes(tensor).cpu().numpy())
                _publish(refit / f"{count}.json", [name, str(tensor.dtype), tensor.shape])
                self.bytes_sent += tensor.nbytes * self.receivers
        if (count + 1) % len(self.outboxes) == self.rank:
            _publish(refit / f"{count + 1}.json", None)
        for rank in range(self.receivers):
            await poll((refit / f"receipt-{rank}").exists, self.timeout_seconds, self.peer_name(rank, sender=False))
        shutil.rmtree(refit)

    async def receive_weight_batches(self) -> AsyncIterator[list[tuple[str, Tensor]]]:
        number = str(next(self.refits))
        refits = [outbox / number for outbox in self.outboxes]
        for count in itertools.count(1):
            sender = count % len(refits)
            label = refits[sender] / f"{count}.json"
            await poll(label.exists, self.timeout_seconds, self.peer_name(sender, sender=True))
            if (fields := json.loads(label.read_text())) is None:
                break
            name, dtype, shape = fields
            data = from_numpy(np.load(label.with_suffix(".npy"), allow_pickle=False))
            self.bytes_received += data.nbytes
            yield [(name, from_bytes(data, dtype, shape))]
        for sender, refit in enumerate(refits):
            await poll(refit.exists, self.timeout_seconds, self.peer_name(sender, sender=True))
            (refit / f"receipt-{self.rank}").touch()

    def finalize(self) -> None:
        shutil.rmtree(self.outbox, ignore_errors=True)

    def _join(self, rank: int, train_world_size: int, rollout_world_size: int, metadata: Sequence[Path]) -> None:
        self.rank, self.receivers, self.outboxes = rank, rollout_world_size, metadata[:train_world_size]


def _publish(path: Path, content: object) -> None:
    """Write under another name first, so that no reader sees half a file."""
    path.with_suffix(".part").write_text(json.dumps(content))
    path.with_suffix(".part").rename(path)

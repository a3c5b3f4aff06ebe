"""Bring the cells of a box together on one policy rank, over the policy's own process group."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keelrl import device
from keelrl.errors import RefitError
from keelrl.layout import Box, Layout
from keelrl.refit.manifest import Holding, Need
from keelrl.refit.plan import Cell, Transfer
from keelrl.refit.planner import Inventory
from keelrl.toolkit.parallel.shards import Shard


class ShardReader:
    """Takes a rank's shards from a lazy iterator, a tensor at a time, and checks them against what was declared."""

    def __init__(self, shards: Iterable[Shard], holdings: Sequence[Holding]) -> None:
        self._shards, self._declared = iter(shards), iter(holdings)
        self._counts = Counter(holding.name for holding in holdings)
        self._early: dict[str, list[Shard]] = {}

    def take(self, name: str) -> dict[Box, Tensor]:
        while len(self._early.get(name, ())) < self._counts[name]:
            shard, declared = next(self._shards, None), next(self._declared)
            if shard is None or Holding.of(shard, declared.exposable) != declared:
                found = shard and Holding.of(shard)
                raise RefitError(f"The policy's weights are not as it declared them: {found} for {declared}.")
            self._early.setdefault(shard.name, []).append(shard)
        return {shard.box: shard.data for shard in self._early.pop(name, ())}

    def finish(self) -> None:
        if extra := next(self._shards, None):
            raise RefitError(f"The policy has a tensor that it did not declare: {extra.name}.")


def gather(
    transfer: Transfer, sender: int, rank: int, held: Mapping[Box, Tensor], allocate: Callable[[Transfer], Tensor]
) -> Tensor | None:
    """Return the transfer's box on `sender`. Every rank that it takes a cell from must call this too."""

    def values(cell: Cell) -> Tensor:
        return held[cell.shard][cell.box.slices(cell.shard)]

    if rank != sender:
        for cell in transfer.cells:
            if cell.gathered_from(sender) == rank:
                _exchange(dist.isend, values(cell).to(device.default_device(), transfer.dtype).contiguous(), sender)
        return None
    if len(transfer.cells) == 1 and rank in transfer.cells[0].holders:
        own = values(transfer.cells[0])
        if own.dtype == transfer.dtype and own.is_contiguous():
            return own
    box = allocate(transfer)
    for cell in transfer.cells:
        place = box[cell.box.slices(transfer.box)]
        if rank in cell.holders:
            place.copy_(values(cell))
        else:
            _receive_into(place, cell.gathered_from(sender))
    return box


def _receive_into(place: Tensor, source: int) -> None:
    landing = place if place.is_contiguous() else place.new_empty(place.shape)
    _exchange(dist.irecv, landing, source)
    if landing is not place:
        place.copy_(landing)


def _exchange(operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
    # As a batch, since NCCL would otherwise make a communicator for each pair of ranks.
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor.view(-1).view(torch.uint8), peer)]):
        work.wait()


def from_every_rank(value: Any, world_size: int) -> list[Any]:
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def gather_layout(
    reader: ShardReader, inventory: Inventory, layouts: Sequence[Layout | None], rank: int, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's layout of the tensors. Every rank calls this, with the layouts of all."""

    def allocate(transfer: Transfer) -> Tensor:
        return torch.empty(transfer.box.size, dtype=transfer.dtype, device=device.default_device())

    for name in inventory.order:
        held = reader.take(name)
        for sender, layout in enumerate(layouts):
            box = Box.whole(inventory.manifest[name].shape) if layout is None else layout.get(name)
            if box is not None:
                transfer, _ = inventory.transfer(name, Need(box, dtype))
                if (tensor := gather(transfer, sender, rank, held, allocate)) is not None:
                    yield name, tensor
    reader.finish()

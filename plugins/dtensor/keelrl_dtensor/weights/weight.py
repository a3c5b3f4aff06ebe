"""This rank's memory for each tensor of the model, and which part of the whole it is."""

from collections.abc import Iterator

import attrs
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from keelrl.layout import Box
from keelrl.toolkit.hf import SavedPart
from keelrl.toolkit.parallel import Shard
from keelrl_dtensor.parallel.tensor_parallel import Cut


def local(tensor: Tensor) -> Tensor:
    """Return this rank's memory for a parameter or gradient."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@attrs.frozen(eq=False)
class Weight:
    """A parameter or persistent buffer: cut by tensor parallelism, and then along its first dimension by FSDP."""

    owner: nn.Module
    attribute: str
    parts: list[SavedPart]
    cut: Cut | None
    primary: bool
    has_partial_gradient: bool
    frozen: bool = False
    master: Tensor | None = None
    """The float32 values in host memory, where `tensor` is only the device's copy of them."""

    @property
    def tensor(self) -> Tensor:
        """Looked up each time, since FSDP and moves between devices replace the object."""
        tensor: Tensor = getattr(self.owner, self.attribute)
        return tensor

    @property
    def stored(self) -> Tensor:
        """The values that are saved and stepped, with their gradient."""
        return self.tensor if self.master is None else self.master

    def shards(self, memory: Tensor | None = None) -> Iterator[Shard]:
        """Yield the saved tensors' boxes in this weight, or in `memory` of the same layout, such as a moment."""
        return self._shards(local(self.stored) if memory is None else memory, self.first_row)

    def gathered_shards(self) -> Iterator[Shard]:
        """Gather over FSDP now, with every rank, and yield those of the whole tensor-parallel slice."""
        stored = self.stored.detach()
        if not isinstance(stored, DTensor):
            return self.shards()
        return self._shards(stored.to(stored.device_mesh.device_type).full_tensor(), 0)  # type: ignore[attr-defined]

    @property
    def first_row(self) -> int:
        """Where FSDP's shard begins in the tensor-parallel slice."""
        if not isinstance(self.tensor, DTensor):
            return 0
        mesh, last = self.tensor.device_mesh, self.tensor.device_mesh.ndim - 1
        return mesh.get_local_rank(last) * -(-len(self.tensor) // mesh.size(last))

    def _shards(self, memory: Tensor, first_row: int) -> Iterator[Shard]:
        held, is_buffer = self._held(memory, first_row), not isinstance(self.tensor, nn.Parameter)
        for part in self.parts:
            for shard in part.shards(held, self.primary, is_buffer):
                yield attrs.evolve(shard, frozen=True) if self.frozen else shard

    def _held(self, memory: Tensor, first_row: int) -> list[tuple[Box, Tensor]]:
        in_slice = Box((first_row, *[0] * memory.ndim)[: memory.ndim], tuple(memory.shape))
        if self.cut is None:
            return [(in_slice, memory)]
        dim, held, start = self.cut.dim, [], 0
        for run in self.cut.runs:
            run_box = Box(_with((0,) * memory.ndim, dim, start), _with(tuple(self.tensor.shape), dim, len(run)))
            if (common := run_box.overlap(in_slice)) is not None:
                offset = _with(common.offset, dim, common.offset[dim] - start + run.start)
                held.append((Box(offset, common.size), memory[common.slices(within=in_slice)]))
            start += len(run)
        return held


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])

"""This rank's memory for each tensor of the model, and which part of the whole it is."""

from collections.abc import Iterator

import attrs
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from keelrl.layout import Box
from keelrl.toolkit.parallel import Shard
from keelrl_dtensor.parallel.tensor_parallel import Cut
from keelrl_dtensor.weights.tensors import Held, SavedPart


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

    @property
    def tensor(self) -> Tensor:
        """Looked up each time, since FSDP and moves between devices replace the object."""
        tensor: Tensor = getattr(self.owner, self.attribute)
        return tensor

    def shards(self, memory: Tensor | None = None) -> Iterator[Shard]:
        """Yield the saved tensors' boxes in this weight, or in `memory` of the same layout, such as a moment."""
        held = self._held(local(self.tensor) if memory is None else memory)
        for part in self.parts:
            yield from part.shards(held, self.primary, is_buffer=not isinstance(self.tensor, nn.Parameter))

    @property
    def first_row(self) -> int:
        """Where FSDP's shard begins in the tensor-parallel slice."""
        if not isinstance(self.tensor, DTensor):
            return 0
        mesh, last = self.tensor.device_mesh, self.tensor.device_mesh.ndim - 1
        return mesh.get_local_rank(last) * -(-len(self.tensor) // mesh.size(last))

    def _held(self, memory: Tensor) -> list[Held]:
        in_slice = Box((self.first_row, *[0] * memory.ndim)[: memory.ndim], tuple(memory.shape))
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

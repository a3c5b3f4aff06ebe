"""Workers that hold tensors and compute nothing, so that refits can be tried at many layouts cheaply."""

import zlib

import torch

from keelrl import GenerationConfig, PolicyConfig
from keelrl.distributed import DistributedInitConfig, torch_distributed_init
from keelrl.layout import Box
from keelrl.refit import RolloutSetup, RolloutWorker, ShardSendMixin, Slot
from keelrl.schema import structure
from keelrl.toolkit.clusters import current_rank
from keelrl.toolkit.parallel.shards import Shard

SHAPES = {
    "model.embed.weight": (301, 16),
    **{f"model.layers.{layer}.{name}": (24, 16) for layer in range(2) for name in ("column", "row", "whole_only")},
    **{f"model.layers.1.experts.{expert}": (8, 16) for expert in range(4)},
    "model.layers.1.bias": (5,),
    "model.scale": (),
}
BUFFER = "model.layers.1.bias"


def value(name, version):
    return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + version))


def part(name, dim, index, count):
    offset, size = [0] * len(SHAPES[name]), list(SHAPES[name])
    offset[dim] = size[dim] * index // count
    size[dim] = size[dim] * (index + 1) // count - offset[dim]
    return Box(tuple(offset), tuple(size))


def layout(style, rank, ranks):
    """Return one rank's boxes: of everything, of some rows of each tensor, of its stage, or as tensor parallelism."""
    boxes = {}
    for name, shape in SHAPES.items():
        if style == "stages" and ("layers.1" in name) != (rank == ranks - 1) and ranks > 1:
            continue
        if style == "tensor" and "experts" in name:
            if int(name[-1]) % ranks == rank:
                boxes[name] = Box.whole(shape)
        elif style == "tensor" and len(shape) == 2 and "whole_only" not in name:
            boxes[name] = part(name, int(name.endswith("row")), rank, ranks)
        elif style == "rows" and shape and name != BUFFER:
            boxes[name] = part(name, 0, rank, ranks)
        else:
            boxes[name] = Box.whole(shape)
    return boxes


def generation_config(transport, **refit):
    return structure({"refit_transport": transport, "refit": {"timeout_seconds": 60, **refit}}, GenerationConfig)


class ToyPolicy(ShardSendMixin):
    def __init__(self):
        self.rank, self.world_size = current_rank()
        if self.world_size > 1:
            torch_distributed_init(DistributedInitConfig())
        self.arrange("whole")

    def arrange(self, style):
        others = [layout(style, rank, self.world_size) for rank in range(self.rank)]
        self.shards = [
            Shard(
                name,
                SHAPES[name],
                box.offset,
                torch.zeros(box.size),
                primary=all(other.get(name) != box for other in others),
                is_buffer=name == BUFFER,
            )
            for name, box in layout(style, self.rank, self.world_size).items()
        ]

    def become(self, version):
        for shard in self.shards:
            shard.data.copy_(value(shard.name, version)[shard.box.slices()])

    def weight_shards(self):
        return iter(self.shards)

    def export_shards(self):
        return self.weight_shards()


class ToyRollout(RolloutWorker):
    def __init__(self):
        super().__init__(RolloutSetup(config=PolicyConfig("toy"), pretrained=None, tokenizer=None))
        self.arrange("whole")

    def arrange(self, style, dtype=torch.float32, replica_size=None):
        ranks = replica_size or self.world_size
        self.boxes = layout(style, self.rank % ranks, ranks)
        self.tensors = {
            name: torch.zeros(box.size, dtype=torch.float32 if name == BUFFER else dtype)
            for name, box in self.boxes.items()
        }

    def open_weights(self, manifest):
        return {
            name: Slot(self.boxes[name], tensor.dtype, None if "whole_only" in name else tensor)
            for name, tensor in self.tensors.items()
        }

    def load_weight(self, name, tensor):
        self.tensors[name].copy_(tensor)

    def sample(self, requests, options, greedy):
        return []

    def differences(self, version):
        return [
            name
            for name, tensor in self.tensors.items()
            if not torch.equal(tensor, value(name, version)[self.boxes[name].slices()].to(tensor.dtype))
        ]

    def held_bytes(self):
        return sum(tensor.nbytes for tensor in self.tensors.values())

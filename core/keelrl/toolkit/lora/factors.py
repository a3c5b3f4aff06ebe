"""An adapter's two factors, `A [rank, inputs]` and `B [outputs, rank]`, as shards at any layout."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from keelrl import device
from keelrl.config import LoraConfig
from keelrl.layout import Box
from keelrl.toolkit.lora.targets import Targets
from keelrl.toolkit.parallel.shards import Shard

PREFIX = "base_model.model."


def factor_names(adapter: str) -> tuple[str, str]:
    """Return the names of A and B. Those of a linear layer are the same in peft's files."""
    return f"{PREFIX}{adapter}.lora_A.weight", f"{PREFIX}{adapter}.lora_B.weight"


def is_factor(name: str) -> bool:
    """Say whether a shard's name is that of an adapter's A or B."""
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def initialise(shards: Iterable[Shard], seed: int) -> None:
    """Start as peft does, with A uniform and B zero. Every rank draws the whole of A and keeps its part."""
    for shard in shards if device.has_values() else ():
        if shard.name.endswith("lora_B.weight"):
            shard.data.zero_()
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode(), seed))
            bound = shard.shape[1] ** -0.5
            shard.data.copy_(torch.empty(shard.shape).uniform_(-bound, bound, generator=generator)[shard.box.slices()])


def merged(
    base: Iterable[Shard],
    factors: Iterable[Shard],
    targets: Targets,
    config: LoraConfig,
    read_original: Callable[[Sequence[Shard]], None] | None = None,
) -> Iterator[Shard]:
    """Yield the base with the adapters added, as float32 copies made one at a time, so that it never drifts.

    `factors` must cover the rows and columns of `base`. Given `read_original`, which fills shards from the model's
    files, a base that is held in the compute type gets back the digits that it lost.
    """
    held = defaultdict(list)
    for factor in factors:
        held[factor.name].append(factor)
    for shard in base:
        if read_original and shard.data.dtype == torch.bfloat16 and not shard.is_buffer:
            shard = _unrounded(shard, read_original)
        if any(targets.regions(shard)):
            shard = attrs.evolve(shard, data=shard.data.to(torch.float32, copy=True))
        for region in targets.regions(shard):
            down, up = factor_names(region.adapter)
            left = _values(held[up], Box((region.rows.start, 0), (len(region.rows), config.rank)))
            right = _values(held[down], Box((0, region.columns.start), (config.rank, len(region.columns))))
            region.values.addmm_(left.to(region.values), right.to(region.values), alpha=config.alpha / config.rank)
        yield shard


def _unrounded(shard: Shard, read_original: Callable[[Sequence[Shard]], None]) -> Shard:
    """Work in host memory, since the device may have no room for an embedding in float32."""
    live = shard.data.cpu()
    original = attrs.evolve(shard, data=torch.empty_like(live, dtype=torch.float32))
    read_original([original])
    # If the files no longer round to the live weights, as after a checkpoint of another base, those were trained on.
    return original if torch.equal(original.data.to(live.dtype), live) else attrs.evolve(shard, data=live.float())


def _values(shards: Sequence[Shard], box: Box) -> Tensor:
    shard = next(each for each in shards if each.box.overlap(box) == box)
    return shard.data[box.slices(within=shard.box)]

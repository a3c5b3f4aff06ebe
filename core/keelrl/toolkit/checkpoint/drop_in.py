"""What makes an export a drop-in for the folder that its model came from: the same names, and the untrained rest."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import torch

from keelrl.layout import Box
from keelrl.toolkit.hf.names import Shapes, StoredNames
from keelrl.toolkit.hf.stored import Plain
from keelrl.toolkit.hf.weights import pretrained_shapes, stored_tensors
from keelrl.toolkit.parallel.shards import Shard

if TYPE_CHECKING:
    from keelrl.toolkit.hf.pretrained import Pretrained

LOGGER = logging.getLogger("keelrl.checkpoint")

_NUMBER = re.compile(r"\.\d+\.")


def under_stored_names(shards: Iterable[Shard], folder: Path, base_model_prefix: str) -> Iterator[Shard]:
    names = StoredNames(pretrained_shapes(folder), base_model_prefix)
    return (names.place(shard) or shard for shard in shards)


def untrained_names(source: Pretrained, written: Shapes) -> list[str]:
    """Name the stored tensors that the model never read, such as towers and multi-token prediction layers."""
    stored = pretrained_shapes(source.folder())
    rest = [name for name in stored if name not in written and not _is_lm_head(name, stored[name], source.vocab_size)]
    if "num_hidden_layers" in source.overrides.get("text_config", source.overrides):
        stacks = {_NUMBER.split(name)[0] for name in written}
        rest = [name for name in rest if _NUMBER.split(name)[0] not in stacks]

    # A layer under a new name was converted from some of the rest, which would bring its old values back.
    converted = [name for name in written if name not in stored and _NUMBER.search(name)]
    if not converted:
        return rest
    if sum(math.prod(stored[name]) for name in rest) > sum(
        math.prod(written[name]) for name in written.keys() - stored
    ):
        LOGGER.warning("The files of %s needed converting, so an export has only what was trained.", source.name)
    return []


def untrained_shards(folder: Path, names: Sequence[str], dtype: torch.dtype | None) -> Iterator[Shard]:
    """Yield each tensor as it is stored, or in `dtype` if it was quantized."""
    tensors = stored_tensors(folder)
    for name in names:
        box = Box.whole(tensors[name].shape)
        shard = Shard(name, box.size, box.offset, tensors[name].read(box))
        yield shard if isinstance(tensors[name], Plain) else attrs.evolve(shard, data=shard.data.to(dtype))


def _is_lm_head(name: str, shape: tuple[int, ...], vocab_size: int) -> bool:
    """A head that was not written is tied or replaced, so its stored copy is stale."""
    return shape[:1] == (vocab_size,) and "mtp" not in name and not _NUMBER.search(name)

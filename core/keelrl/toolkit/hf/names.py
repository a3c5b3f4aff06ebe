"""Where a language model's tensors lie in its files: under a wrapper's prefix, or in one stack of all experts."""

import re
from collections.abc import Mapping

import attrs

from keelrl.toolkit.parallel.shards import Shard

Shapes = Mapping[str, tuple[int, ...]]

_EXPERT = re.compile(r"(?P<stack>.+\.experts)\.(?P<expert>\d+)\.(?P<part>gate|up|down)_proj\.weight")


@attrs.frozen
class StoredNames:
    """Translates from the names that the language model's `save_pretrained` writes to those in a folder."""

    shapes: Shapes
    base_model_prefix: str = "model"

    def place(self, shard: Shard) -> Shard | None:
        """Return the same memory as a box of the stored tensor that holds it, or None if the folder has none."""
        if name := self._spelling(shard.name):
            return attrs.evolve(shard, name=name)
        if not (expert := _EXPERT.fullmatch(shard.name)):
            return None
        rows, columns = shard.shape
        stack, height = ("down_proj", rows) if expert["part"] == "down" else ("gate_up_proj", 2 * rows)
        name, index = self._spelling(f"{expert['stack']}.{stack}"), int(expert["expert"])
        if name is None or self.shapes[name][1:] != (height, columns) or index >= self.shapes[name][0]:
            return None
        offset = (index, shard.offset[0] + rows * (expert["part"] == "up"), shard.offset[1])
        return attrs.evolve(shard, name=name, shape=self.shapes[name], offset=offset, data=shard.data[None])

    def _spelling(self, name: str) -> str | None:
        base = f"{self.base_model_prefix}."
        inner = name.removeprefix(base)
        wrapped = (f"{base}language_model.{inner}", f"language_model.{name}")
        # transformers 5 took a level out of the vision towers that older files have.
        spellings = (name, inner, base + name, *wrapped, name.replace("vision_tower.", "vision_tower.vision_model."))
        return next((spelling for spelling in spellings if spelling in self.shapes), None)

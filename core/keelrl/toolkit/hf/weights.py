"""Read boxes of tensors from a Hugging Face safetensors folder."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from keelrl.errors import ModelError
from keelrl.layout import Box
from keelrl.toolkit.hf.names import StoredNames
from keelrl.toolkit.hf.stored import Plain, Stored, dequantizing
from keelrl.toolkit.parallel.shards import Shard

SINGLE_FILE = "model.safetensors"
FILE_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


def is_pretrained(folder: Path) -> bool:
    return (folder / SINGLE_FILE).is_file() or (folder / FILE_INDEX).is_file()


def pretrained_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of every stored tensor, reading only headers. Empty if the folder has no safetensors."""
    return {name: tensor.shape for name, tensor in stored_tensors(Path(folder)).items()}


def read_pretrained(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.read(Box.whole(tensor.shape)) for name, tensor in stored_tensors(folder).items()}


def load_pretrained(folder: Path, shards: Iterable[Shard], base_model_prefix: str = "") -> None:
    """Fill each shard with its box of the stored tensor, under any name that `StoredNames` knows for it."""
    pretrained_reader(folder, base_model_prefix)(shards)


def pretrained_reader(folder: Path, base_model_prefix: str) -> Callable[[Iterable[Shard]], None]:
    """Open the files once, for many calls of `load_pretrained`."""
    tensors = stored_tensors(Path(folder))
    if not tensors:
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {FILE_INDEX}. Pickled weights are never loaded.")
    names = StoredNames({name: tensor.shape for name, tensor in tensors.items()}, base_model_prefix)
    return partial(_fill, folder, tensors, names)


@torch.no_grad()
def _fill(folder: Path, tensors: Mapping[str, Stored], names: StoredNames, shards: Iterable[Shard]) -> None:
    for wanted in shards:
        shard = names.place(wanted)
        if shard is None:
            raise ModelError(f"{folder} has no tensor {wanted.name}.")
        if (shape := names.shapes[shard.name]) != tuple(shard.shape):
            raise ModelError(f"{shard.name} is {list(shape)} in {folder}, but the model needs {list(shard.shape)}.")
        if shard.box.numel:
            values = tensors[shard.name].read(shard.box)
            _require_unquantized(values, shard, folder)
            shard.data.copy_(values)


def _require_unquantized(values: torch.Tensor, shard: Shard, folder: Path) -> None:
    plain = values.is_floating_point() and values.element_size() > 1
    if not plain and not shard.is_buffer and values.dtype != shard.data.dtype:
        raise ModelError(f"{shard.name} is quantized ({values.dtype}) in {folder}, with no scales that can be read.")


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Open the folder's files. A quantized tensor has the name and the shape that it had before."""
    plain: dict[str, Plain] = {}
    for file_name in _file_names(folder):
        try:
            file = safe_open(folder / file_name, "pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{folder / file_name} is missing or damaged: {error}") from error
        plain |= {name: Plain(file, name) for name in file.keys()}  # noqa: SIM118
    config = read_json(folder / "config.json", ModelError) if (folder / "config.json").is_file() else {}
    return dequantizing(plain, config.get("quantization_config") or {})


def _file_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    if not (folder / FILE_INDEX).is_file():
        return []
    weight_map = read_json(folder / FILE_INDEX, ModelError).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{folder / FILE_INDEX} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{folder / FILE_INDEX} names {name!r}, which is not a file in its folder.")
    return sorted(set(weight_map.values()))


def read_json(path: Path, error_class: type[Exception]) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise error_class(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise error_class(f"{path} is damaged: it is not JSON ({error}).") from error
    if not isinstance(stored, dict):
        raise error_class(f"{path} is damaged: it is not a JSON object.")
    return stored

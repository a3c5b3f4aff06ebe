"""Read boxes of tensors from a Hugging Face safetensors folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from keelrl.errors import ModelError
from keelrl.toolkit.parallel.shards import Shard

SINGLE_FILE = "model.safetensors"
FILE_INDEX = "model.safetensors.index.json"


def is_pretrained(folder: Path) -> bool:
    return (folder / SINGLE_FILE).is_file() or (folder / FILE_INDEX).is_file()


def pretrained_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of every stored tensor, reading only headers. Empty if the folder has no safetensors."""
    return {name: tuple(file.get_slice(name).get_shape()) for name, file in _open_all(Path(folder)).items()}


def read_pretrained(folder: Path) -> dict[str, torch.Tensor]:
    return {name: file.get_tensor(name) for name, file in _open_all(folder).items()}


@torch.no_grad()
def load_pretrained(folder: Path, shards: Iterable[Shard], base_model_prefix: str = "") -> None:
    """Fill each shard with its box of the stored tensor, which may be named with or without `base_model_prefix`."""
    files = _open_all(Path(folder))
    if not files:
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {FILE_INDEX}. Pickled weights are never loaded.")
    prefix = f"{base_model_prefix}." if base_model_prefix else ""
    for shard in shards:
        spellings = (shard.name, shard.name.removeprefix(prefix), prefix + shard.name)
        name = next((name for name in spellings if name in files), None)
        if name is None:
            raise ModelError(f"{folder} has no tensor {shard.name}.")
        stored = files[name].get_slice(name)
        if tuple(stored.get_shape()) != tuple(shard.shape):
            raise ModelError(f"{name} is {stored.get_shape()} in {folder}, but the model needs {list(shard.shape)}.")
        if shard.box.numel:
            values = stored[shard.box.slices()] if shard.shape else files[name].get_tensor(name)
            _require_unquantized(values, shard, folder)
            shard.data.copy_(values)


def _require_unquantized(values: torch.Tensor, shard: Shard, folder: Path) -> None:
    plain = values.is_floating_point() and values.element_size() > 1
    if not plain and not shard.is_buffer and values.dtype != shard.data.dtype:
        raise ModelError(f"{shard.name} is quantized ({values.dtype}) in {folder}. Training needs unquantized weights.")


def _open_all(folder: Path) -> dict[str, Any]:
    """Return the open file that holds each tensor."""
    files: dict[str, Any] = {}
    for file_name in _file_names(folder):
        try:
            file = safe_open(folder / file_name, "pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{folder / file_name} is missing or damaged: {error}") from error
        files |= dict.fromkeys(file.keys(), file)
    return files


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

"""Write the weights as a Hugging Face folder, with no process holding more than one whole tensor."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import torch

from keelrl.cluster import WorkerGroup
from keelrl.errors import CheckpointError, KeelError
from keelrl.toolkit.checkpoint import drop_in, folders
from keelrl.toolkit.checkpoint.folders import PathLike, Staging
from keelrl.toolkit.checkpoint.index import Table
from keelrl.toolkit.checkpoint.pieces import PieceReader, write_on_every_rank, write_pieces
from keelrl.toolkit.checkpoint.source import Checkpointable
from keelrl.toolkit.checkpoint.tensor_files import Spec, byte_count, write_tensors
from keelrl.toolkit.hf.weights import FILE_INDEX, SINGLE_FILE, read_json
from keelrl.toolkit.parallel.shards import Shard

if TYPE_CHECKING:
    from keelrl.toolkit.hf.pretrained import Pretrained

MANIFEST = "keelrl_export.json"

Plan = dict[str, dict[str, Spec]]
"""The tensors of each file."""


def export_hf(
    workers: WorkerGroup,
    path: PathLike,
    write_extras: Callable[[Path], None],
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5 * 10**9,
    source: Pretrained | None = None,
) -> None:
    """Write `worker.export_shards()` as safetensors, and let `write_extras(folder)` add the config and tokenizer.

    `dtype` applies to parameters, not buffers. An earlier export at `path` is replaced; files added to it are kept.
    Given the `source` of the weights, the export has its tensor names, and its tensors that were not trained.
    """
    staging = workers.once(partial(Staging.to_replace, folders.absolute(path), MANIFEST))
    try:
        # Ranks swap pieces through files, then one rank writes each file: network file systems mangle shared writes.
        spill = partial(write_on_every_rank, workers, target=staging.target, folder=staging.folder, dtype=dtype)
        table = Table.join(spill(_spill, source=source))
        written = {name: tensor.shape for name, tensor in table.tensors.items()}
        if source and (names := drop_in.untrained_names(source, written)):
            table = Table.join([table, *spill(_carry_over, source=source, names=names, ranks=workers.size)])
        plan = _plan(table, max_file_bytes)
        if len(plan) > 1 or not _is_assembled(table):
            arguments = {"folder": staging.folder, "table": table, "plan": plan, "ranks": workers.size}
            write_on_every_rank(workers, _assemble, staging.target, **arguments)
        workers.once(partial(_publish, staging, table, plan, write_extras))
    finally:
        staging.discard()


def _spill(
    worker: Checkpointable, rank: int, folder: Path, dtype: torch.dtype | None, source: Pretrained | None
) -> Table:
    def shards() -> Iterator[Shard]:
        exported = worker.export_shards()
        if source:
            prefix = getattr(worker.modules()[0], "base_model_prefix", "model")
            exported = drop_in.under_stored_names(exported, source.folder(), prefix)
        for shard in exported:
            casts = dtype and shard.primary and shard.data.is_floating_point() and not shard.is_buffer
            yield attrs.evolve(shard, data=shard.data.to(dtype)) if casts else shard

    return write_pieces(folder, f"pieces-{rank:05d}", shards)


def _carry_over(
    _worker: object,
    rank: int,
    folder: Path,
    dtype: torch.dtype | None,
    source: Pretrained,
    names: list[str],
    ranks: int,
) -> Table:
    shards = partial(drop_in.untrained_shards, source.folder(), names[rank::ranks], dtype)
    return write_pieces(folder, f"untrained-{rank:05d}", shards)


def _plan(table: Table, max_file_bytes: int) -> Plan:
    files: list[dict[str, Spec]] = [{}]
    used = 0
    for name, tensor in table.tensors.items():
        spec = tensor.shape, tensor.dtype
        if used and used + byte_count(spec) > max_file_bytes:
            files.append({})
            used = 0
        files[-1][name] = spec
        used += byte_count(spec)
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": specs for number, specs in enumerate(files, 1)}


def _is_assembled(table: Table) -> bool:
    return len(table.files) == 1 and all(len(tensor.pieces) == 1 for tensor in table.tensors.values())


def _assemble(_worker: object, rank: int, folder: Path, table: Table, plan: Plan, ranks: int) -> None:
    for file_name, specs in list(plan.items())[rank::ranks]:
        # A reader for each tensor, since an open file keeps what was read from it mapped.
        write_tensors(folder / file_name, specs, ((name, PieceReader(folder, table).whole(name)) for name in specs))


def _publish(staging: Staging, table: Table, plan: Plan, write_extras: Callable[[Path], None]) -> None:
    folder = staging.folder
    with folders.disk_errors(staging.target):
        for pieces in table.files:
            if len(plan) == 1 and _is_assembled(table):
                (folder / pieces).rename(folder / SINGLE_FILE)
            else:
                (folder / pieces).unlink()
        if len(plan) > 1:
            total = sum(byte_count(spec) for specs in plan.values() for spec in specs.values())
            weight_map = {name: file_name for file_name, specs in plan.items() for name in specs}
            _write_json(folder / FILE_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
        try:
            write_extras(folder)
        except KeelError:
            raise
        except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
            raise CheckpointError(f"Cannot write the config and tokenizer of {staging.target}: {error}") from error
        _write_json(folder / MANIFEST, {"files": sorted(path.name for path in folder.iterdir())})
        if (staging.target / MANIFEST).is_file():
            exported = read_json(staging.target / MANIFEST, CheckpointError).get("files")
            staging.keep_additions(stale=exported if isinstance(exported, list) else ())
    staging.swap_in()


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

"""A run's checkpoints. A folder is named `step-N` only while it is whole, so a kill can come at any moment."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from keelrl import CheckpointError, Policy
from keelrl.toolkit import checkpoint
from keelrl_train.run.folder import write_synced

LOGGER = logging.getLogger("keelrl.train")

STATE = "train.json"
_NAME = re.compile(r"step-(\d+)")
_SCRATCH = ".scratch-"


@attrs.frozen
class Start:
    """Where a run begins or resumes."""

    step: int = 0
    folder: Path | None = None
    state: Mapping[str, Any] = attrs.field(factory=dict)


class Checkpoints:
    """Saves in the background, one at a time, and keeps the newest `keep`."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self._saving: Future[None] | None = None

    def latest(self, verify: Callable[[Path], None]) -> Start:
        """Return the newest sound checkpoint, and set aside any damaged ones after it."""
        checkpoint.remove_stale_staging(self.folder)
        for leftover in self.folder.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        damaged: dict[Path, CheckpointError] = {}
        for folder in reversed(self._saved()):
            try:
                start = _read(folder)
                verify(folder)
            except CheckpointError as error:
                damaged[folder] = error
                continue
            for other, problem in damaged.items():
                LOGGER.warning("The checkpoint %s is damaged, so %s is used. %s", other.name, folder.name, problem)
                with checkpoint.disk_errors(other):
                    shutil.rmtree(other.with_name(f"damaged-{other.name}"), ignore_errors=True)
                    other.rename(other.with_name(f"damaged-{other.name}"))
            return start
        if damaged:
            problems = " ".join(map(str, damaged.values()))
            raise CheckpointError(f"Every checkpoint is damaged. To start again, delete {self.folder}. {problems}")
        return Start()

    def save(self, policy: Policy, step: int, state: Mapping[str, Any]) -> None:
        """Copy the policy's state to host memory, and return while it is being written."""
        self.wait()
        draft = self._scratch(f"step-{step:06d}")
        written = policy.start_checkpoint(draft, draft)
        thread = ThreadPoolExecutor(1, thread_name_prefix="keelrl-checkpoint")
        self._saving = thread.submit(self._commit, written, draft, {"step": step, "state": state})
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that is running."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _commit(self, written: Future[Any], draft: Path, content: Mapping[str, Any]) -> None:
        try:
            written.result()
            with checkpoint.atomic_folder(self.folder / draft.name.removeprefix(_SCRATCH)) as staging:
                draft.replace(staging)
                write_synced(staging / STATE, {**content, "sha256": _digest(content)})
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for old in self._saved()[: -self.keep]:
            with checkpoint.disk_errors(old):
                shutil.rmtree(old.rename(self._scratch(old.name)))

    def _saved(self) -> list[Path]:
        steps = {path: int(match[1]) for path in self.folder.glob("*") if (match := _NAME.fullmatch(path.name))}
        return sorted(steps, key=steps.__getitem__)

    def _scratch(self, name: str) -> Path:
        return self.folder / (_SCRATCH + name)


def _read(folder: Path) -> Start:
    try:
        content = json.loads((folder / STATE).read_bytes())
        if content.pop("sha256") != _digest(content):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder / STATE} is damaged: {error}.") from error
    return Start(content["step"], folder, content["state"])


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()

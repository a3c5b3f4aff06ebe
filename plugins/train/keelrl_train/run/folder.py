"""A run's `output_dir`: who may write to it, and whether a new command is the run that it holds."""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import attrs

from keelrl import ConfigError, KeelError, discovery
from keelrl.schema import unstructure
from keelrl.toolkit.checkpoint import disk_errors
from keelrl_train.config.sections import FAMILY, TrainConfig
from keelrl_train.data.dataset import Split
from keelrl_train.run.checkpoints import saved_steps, step_of
from keelrl_train.user_code import spec_of

LOGGER = logging.getLogger("keelrl.train")

FORMAT, VERSION = "keelrl-run", 1
RECORD, LOCK, DRAFT = "run.json", ".lock", ".run.json.draft"
_SECTIONS = "keelrl_config_sections"

# Changing these does not change what a run has learned.
_BOOKKEEPING = {"steps", "output_dir", "checkpoint_every", "keep_checkpoints", "max_restarts", "trackers"}


@attrs.frozen
class Record:
    """The content of `run.json`."""

    config: Mapping[str, Any]
    identity: Mapping[str, Mapping[str, str]]
    """What must not change once a run has something to resume: a config key, to its `name` and `fingerprint`."""
    finished_step: int | None = None

    @classmethod
    def of(cls, config: TrainConfig, train: Split) -> Self:
        family = "grpo" if config.algorithm in FAMILY else config.algorithm
        data = f"{train.rows.fingerprint()}:{len(train.indices)}"
        identity: dict[str, dict[str, str]] = {
            "policy.model_name": {"name": config.policy.model_name, "fingerprint": _model_fingerprint(config)},
            "data.train": {"name": f"{train.source}, {len(train.indices)} rows", "fingerprint": data},
            "algorithm": {"name": config.algorithm, "fingerprint": family},
        }
        return cls(json.loads(json.dumps(unstructure(config), default=spec_of)), identity)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the record in `folder`, or None if that is not a run's."""
        try:
            saved = json.loads((folder / RECORD).read_bytes())
            if saved["format"] != FORMAT:
                return None
            if saved["version"] != VERSION:
                raise ConfigError(f"{folder} has run format {saved['version']}, and this keelrl reads {VERSION}.")
            return cls(saved["config"], saved["identity"], saved["finished_step"])
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def changed_keys(self, earlier: "Record") -> list[str]:
        before, now = (dict(_flattened(_in_todays_keys(record.config))) for record in (earlier, self))
        known_by_content = {*self.identity} - {"algorithm"}
        keys = (before.keys() | now.keys()) - _BOOKKEEPING - known_by_content
        return sorted(key for key in keys if before.get(key) != now.get(key))


class RunFolder:
    """An `output_dir` that this process has to itself."""

    def __init__(self, path: Path, record: Record) -> None:
        self.path = path
        self.record = record
        self.final = path / "final"
        self.checkpoints = path / "checkpoints"
        self.is_finished = False

    def admit(self, steps: int) -> None:
        """Refuse a command that is not the run here, or would lose what it made. Then record this one."""
        earlier = Record.read(self.path)
        saved = list(map(step_of, saved_steps(self.checkpoints)))
        if earlier and (saved or earlier.finished_step is not None):
            self._require_same_run(earlier)
            changed = ", ".join(self.record.changed_keys(earlier))
            reached = max([*saved, earlier.finished_step or 0])
            if steps < reached:
                raise self._refusal(f"is at step {reached}, past steps={steps}")
            # A callback may have ended it early.
            has_ended = earlier.finished_step is not None and steps in (earlier.finished_step, earlier.config["steps"])
            if has_ended and changed:
                raise self._refusal(f"is finished, and had another {changed}")
            self.is_finished = has_ended and self.final.is_dir()
            if self.is_finished:
                return
            if not saved:
                raise self._refusal("is finished, and has no checkpoint to go on from")
            if changed:
                LOGGER.warning("Resuming with other settings than before: %s.", changed)
        self._write(self.record)

    def mark_finished(self, step: int) -> None:
        self._write(attrs.evolve(self.record, finished_step=step))

    def _require_same_run(self, earlier: Record) -> None:
        for key, now in self.record.identity.items():
            before = earlier.identity[key]
            if before["fingerprint"] != now["fingerprint"]:
                change = "has changed since" if before["name"] == now["name"] else f"is now {now['name']}"
                raise self._refusal(f"cannot resume: its {key} was {before['name']}, and {change}")

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"The run in {self.path} {reason}. For a new run, choose another output_dir.")

    def _write(self, record: Record) -> None:
        with disk_errors(self.path / RECORD), (self.path / DRAFT).open("w", encoding="utf-8") as file:
            print(
                json.dumps({"format": FORMAT, "version": VERSION, **attrs.asdict(record)}, indent=2),
                file=file,
                flush=True,
            )
            os.fsync(file.fileno())
            (self.path / DRAFT).replace(self.path / RECORD)


def require_usable(output_dir: str) -> Path:
    """Return the path of a folder that is missing, empty or a run's."""
    path = Path(output_dir).expanduser()
    with disk_errors(path):
        if path.exists() and not path.is_dir():
            raise ConfigError(f"output_dir: {path} is a file, not a folder.")
        names = sorted({entry.name for entry in path.iterdir()} - {LOCK, DRAFT}) if path.exists() else []
    if names and Record.read(path) is None:
        found = f"something else ({', '.join(names[:5])}), with no sound {RECORD} of keelrl's"
        raise ConfigError(f"output_dir: {path} already holds {found}. Choose a new or empty folder.")
    return path


@contextmanager
def claim_folder(config: TrainConfig, train: Split) -> Iterator[RunFolder]:
    """Lock the run's folder. The system releases the lock however this process ends."""
    path = require_usable(config.output_dir).absolute()
    with disk_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"output_dir: another run is using {path} right now.") from None
        except OSError as error:
            LOGGER.warning("%s cannot be locked (%s). Make sure that no other run uses it.", path, error.strerror)
        folder = RunFolder(path, Record.of(config, train))
        folder.admit(config.steps)
        yield folder


def _model_fingerprint(config: TrainConfig) -> str:
    """Digest a model's name, and for a folder its config and samples from all over its weights."""
    folder = Path(config.policy.model_name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else config.policy.model_name
    digest = hashlib.sha256(json.dumps([name, config.policy.hf_config_overrides], sort_keys=True, default=str).encode())
    for path in sorted([*folder.glob("config.json"), *folder.glob("*.safetensors")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _in_todays_keys(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Read a stored config as one given today, so that neither a new key nor a new name for one is a change."""
    try:
        config = TrainConfig.from_dict(stored)
    except KeelError:  # A plugin that it needs is gone.
        return stored
    keys = config.to_dict()
    if config.backend in discovery.names(_SECTIONS):  # Leaving this section out is giving its defaults.
        keys["policy"].setdefault(config.backend, unstructure(discovery.load(_SECTIONS, config.backend)()))
    return keys


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]

"""Quantize a model without training it, and measure what that costs."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import attrs
import torch

from keelrl import DataError, device
from keelrl.toolkit.checkpoint import atomic_folder
from keelrl.toolkit.hf import Pretrained
from keelrl_modelopt.calibration import sites
from keelrl_modelopt.calibration.calibrating import Calibrator, load_whole
from keelrl_modelopt.calibration.data import Rows, read_rows
from keelrl_modelopt.calibration.result import Calibration
from keelrl_modelopt.config import PROMPTS, RANDOM, ModelOptConfig
from keelrl_modelopt.formats import Recipe
from keelrl_modelopt.ptq.export import MARKER, require_exportable, write_packed


@attrs.frozen(kw_only=True)
class Report:
    layers: dict[str, int]
    """How many weights are quantized in each way."""
    held_out_tokens: int
    loss_before: float | None
    """Nats per token, or None where there is no text to measure on."""
    loss_after: float | None
    bytes_before: int
    bytes_after: int


@attrs.frozen(kw_only=True)
class Job:
    pretrained: Pretrained
    config: ModelOptConfig
    held_out: str | None
    held_out_size: int
    trained: bool
    """Whether the model comes with the calibration that it was trained under. `config` then says only what to read."""

    def run(self, out: Path, dtype: torch.dtype) -> Report:
        with atomic_folder(out, marker=MARKER) as folder:
            calibration, held_out = self._calibration_and_held_out()
            require_exportable(calibration)
            model = load_whole(self.pretrained, torch.float32).to(device.default_device())
            loss_before = _loss(model, held_out)
            calibrated = sites.attach(model, calibration)
            for site, layers in calibrated:
                for (_, part), layer in zip(site.parts, layers, strict=True):
                    part.copy_(layer.round_weight(part))
            with sites.rounding_inputs(calibrated):
                loss_after = _loss(model, held_out)
            write_packed(model.cpu(), calibration, self.pretrained, folder, dtype)
            return Report(
                layers=dict(Counter(str(layer.scheme) for layer in calibration.layers.values())),
                held_out_tokens=sum(len(row) - 1 for row in held_out),
                loss_before=loss_before,
                loss_after=loss_after,
                bytes_before=_weight_bytes(self.pretrained.folder()),
                bytes_after=_weight_bytes(folder),
            )

    def _calibration_and_held_out(self) -> tuple[Calibration, Rows]:
        config = self.config
        held_out = self._read(self.held_out, self.held_out_size) if self.held_out else ()
        if self.trained:
            return Calibration.read(self.pretrained.folder()), held_out
        recipe = Recipe.load(config.format_names, config.auto_quantize_bits, config.block_size)
        examples: Rows = ()
        if not held_out and config.calib_data != RANDOM:
            examples, held_out = self._split(config.calib_size if recipe.needs_data else 0)
            config = attrs.evolve(config, calib_data=PROMPTS)
        calibrator = Calibrator(
            config=config, recipe=recipe, pretrained=self.pretrained, dtype=torch.float32, examples=examples
        )
        return calibrator.obtain(), held_out

    def _split(self, wanted: int) -> tuple[Rows, Rows]:
        """Hold out the rows after those that calibrate. Of a short file, that is at most a quarter."""
        rows = self._read(self.config.calib_data, wanted + self.held_out_size)
        count = max(len(rows) - wanted, min(self.held_out_size, math.ceil(len(rows) / 4)))
        if wanted and count == len(rows):
            raise DataError(f"{self.config.calib_data} has one row, too few to calibrate on and to hold some out.")
        return rows[:-count], rows[-count:]

    def _read(self, source: str, count: int) -> Rows:
        length = min(self.config.max_sample_length, self.pretrained.max_length)
        return read_rows(source, count, length, self.pretrained.load_tokenizer(), self.pretrained.vocab_size)


@torch.no_grad()
def _loss(model: Any, rows: Rows) -> float | None:
    total, tokens = 0.0, 0
    for row in rows:
        if len(row) > 1:
            ids = torch.tensor([row], device=model.device)
            total += float(model(input_ids=ids, labels=ids, use_cache=False).loss) * (len(row) - 1)
            tokens += len(row) - 1
    return total / tokens if tokens else None


def _weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

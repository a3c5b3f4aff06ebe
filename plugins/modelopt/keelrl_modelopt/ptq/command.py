"""`keelrl quantize`. It imports torch only once it runs, so that `--help` is quick."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import attrs
import typer
from typer import Argument, Option

from keelrl import ConfigError, PolicyConfig
from keelrl.schema import structure
from keelrl_modelopt.config import DEFAULT_DATA, ModelOptConfig

if TYPE_CHECKING:
    from keelrl_modelopt.ptq.post_training import Report

_DEFAULT_FORMAT = "FP8_DEFAULT_CFG"
_DTYPES = ("bfloat16", "float16", "float32")


def quantize(
    model: Annotated[str, Argument(help="A hub name or a folder, such as a run's `final`.")],
    out: Annotated[Path | None, Option(help="Where to write. By default, NAME-quantized here.")] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format", help=f"A ModelOpt config or YAML file. By default, the one trained in, or {_DEFAULT_FORMAT}."
        ),
    ] = None,
    bits: Annotated[float | None, Option(help="Search among each --format for this many bits a weight.")] = None,
    block_size: Annotated[int | None, Option(help="Weights that share a range, in place of the format's.")] = None,
    data: Annotated[str | None, Option(help="A hub data set, text or JSONL file, or random.")] = None,
    calib_size: Annotated[int, Option(help="The most rows to calibrate on.")] = 512,
    max_sample_length: Annotated[int, Option(help="A row is cut after this many tokens.")] = 1024,
    batch_size: Annotated[int, Option(help="The most rows in one calibration pass.")] = 32,
    held_out: Annotated[str | None, Option(help="Text to measure on. By default, further rows of --data.")] = None,
    held_out_size: Annotated[int, Option(min=1, help="The most rows to measure on.")] = 32,
    dtype: Annotated[str, Option(help=f"Of the tensors that stay unquantized: {', '.join(_DTYPES)}.")] = "bfloat16",
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let the model run its own code.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Quantize a model and pack it for serving. Show its held-out loss and its size, before and after."""
    if dtype not in _DTYPES:
        raise ConfigError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    keys = {"quant_cfg": formats or _DEFAULT_FORMAT, "auto_quantize_bits": bits, "block_size": block_size}
    sizes = {"calib_size": calib_size, "max_sample_length": max_sample_length, "batch_size": batch_size}
    config = structure({**keys, **sizes, "calib_data": data or DEFAULT_DATA}, ModelOptConfig)

    import torch

    from keelrl.toolkit.hf import Pretrained
    from keelrl_modelopt.calibration.result import FILE_NAME
    from keelrl_modelopt.ptq.post_training import Job

    pretrained = Pretrained.open(PolicyConfig(model, trust_remote_code=trust_remote_code))
    if pretrained.adapter:
        raise ConfigError(f"{model} is a LoRA adapter. Quantize a merged export, such as its run's final/.")
    trained = not (formats or bits or block_size) and (pretrained.folder() / FILE_NAME).is_file()
    held_out = held_out or (data if trained else None)
    job = Job(pretrained=pretrained, config=config, held_out=held_out, held_out_size=held_out_size, trained=trained)
    out = out or Path(f"{Path(pretrained.name).name}-quantized")
    report = job.run(out, getattr(torch, dtype))
    typer.echo(json.dumps(attrs.asdict(report) | {"out": str(out)}) if as_json else _summary(report, out))


def _summary(report: "Report", out: Path) -> str:
    loss = "not measured; name some text with --held-out"
    if report.loss_before is not None:
        loss = f"{report.loss_before:.3f} -> {report.loss_after:.3f} on {report.held_out_tokens:,} tokens"
    lines = [
        *(f"{count} layers: {scheme}" for scheme, count in report.layers.items()),
        f"Held-out loss: {loss}",
        f"Size: {report.bytes_before / 1e6:,.1f} MB -> {report.bytes_after / 1e6:,.1f} MB",
        f"The quantized model is in {out}",
    ]
    return "\n".join(lines)

"""Try a format on a copy of a model's structure, so that a bad one is refused before the model is touched."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from keelrl import ConfigError, device
from keelrl_modelopt import compat
from keelrl_modelopt.formats import Format

_UNQUANTIZED_BITS = 16


def rehearse(model: nn.Module, format: Format) -> nn.Module:
    """Return a copy that shares the model's weights and has the format's quantizers, not yet calibrated."""
    twin = _structure_of(model)
    try:
        with compat.quiet():
            compat.mtq.replace_quant_module(twin)
            compat.mtq.set_quantizer_by_cfg(twin, format.config["quant_cfg"])
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise ConfigError(f"quant_cfg: {format.name} does not apply to this model: {error}") from error
    if not enabled_quantizers(twin):
        raise ConfigError(f"quant_cfg: {format.name} inserts no quantizer into this model, so nothing would change.")
    for name, weight, quantizer in _weights(twin):
        for stage in enabled_quantizers(quantizer).values():
            _require_whole_blocks(format, name, weight, stage.block_sizes or {})
    return twin


def enabled_quantizers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, compat.TensorQuantizer) and each.is_enabled}


def require_kernels(twin: nn.Module, format: Format) -> None:
    """Refuse a format whose quantizers ModelOpt cannot run on this machine."""
    for quantizer in () if device.has_cuda() else enabled_quantizers(twin).values():
        blocks = quantizer.block_sizes or {}
        if blocks.get("type") == "dynamic" or "scale_bits" in blocks or quantizer.rotate_is_enabled:
            raise ConfigError(f"quant_cfg: {format.name} needs CUDA, since ModelOpt has no CPU kernels for it.")


def mean_bits(twin: nn.Module) -> float:
    """Return the bits of a linear layer's weight on average, as ModelOpt's search counts them."""
    sized = [
        (weight.numel(), _bits(quantizer))
        for name, weight, quantizer in _weights(twin)
        if weight.ndim == 2 and not isinstance(twin.get_submodule(name), nn.Embedding)
    ]
    return sum(count * bits for count, bits in sized) / sum(count for count, _ in sized)


def untouched_layers(twins: Sequence[nn.Module]) -> list[str]:
    """Name the layers that no format quantizes, such as the LM head. ModelOpt's search would, unless it is told."""
    layers = [(name, bool(enabled_quantizers(each))) for twin in twins for name, _, each in _weights(twin)]
    return sorted({name for name, _ in layers} - {name for name, is_quantized in layers if is_quantized})


def _bits(quantizer: nn.Module) -> int:
    stages = [stage.num_bits for stage in enabled_quantizers(quantizer).values()]
    return min((sum(bits) + 1 if isinstance(bits, tuple) else bits for bits in stages), default=_UNQUANTIZED_BITS)


def _weights(twin: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module]]:
    for name, module in twin.named_modules():
        if isinstance(module, compat.QuantModule):
            yield from ((name, weight, quantizer) for weight, quantizer in module.iter_weights_for_calibration())


def _require_whole_blocks(format: Format, name: str, weight: Tensor, blocks: dict[Any, Any]) -> None:
    for axis, size in blocks.items():
        if isinstance(axis, int) and size and weight.shape[axis] % size:
            fits = max(each for each in range(1, size) if weight.shape[axis] % each == 0 == size % each)
            advice = "" if blocks.get("type") == "dynamic" else f" Try block_size {fits}."
            raise ConfigError(
                f"quant_cfg: the block size of {format.name}, {size}, does not divide "
                f"the {weight.shape[axis]} features of {name}.{advice}"
            )


def _structure_of(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    vars(twin).update({key: value.copy() for key, value in vars(module).items() if isinstance(value, dict | set)})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _structure_of(child)
    return twin

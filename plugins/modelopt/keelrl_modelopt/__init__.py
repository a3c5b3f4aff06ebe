"""Quantization and quantization-aware training with NVIDIA ModelOpt. docs/quantization.md is the manual."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl_modelopt.cache import get_modelopt_checkpoint_dir, symlink_pre_quantized_model
    from keelrl_modelopt.calibration.data import MAX_OUTPUT_LEN, MAX_SEQ_LEN, _DictDataset, get_tokenizer
    from keelrl_modelopt.calibration.forward_loop import get_forward_loop_func
    from keelrl_modelopt.calibration.megatron_models import quantization_layer_spec
    from keelrl_modelopt.calibration.quantizing import quantize_model
    from keelrl_modelopt.config import ModelOptConfig
    from keelrl_modelopt.ptq.export import export_quantized

__all__ = [
    "MAX_OUTPUT_LEN",
    "MAX_SEQ_LEN",
    "ModelOptConfig",
    "_DictDataset",
    "export_quantized",
    "get_forward_loop_func",
    "get_modelopt_checkpoint_dir",
    "get_tokenizer",
    "quantization_layer_spec",
    "quantize_model",
    "symlink_pre_quantized_model",
]

__getattr__ = lazy_exports(__name__)

"""Count a model's FLOPs, and compare them with a device's peak. Importing this package does not import torch.

Training is 3 times the forward matmuls, at 2 FLOPs a multiply-add. Causal attention covers S²/2 pairs, the LM head
counts once, the embedding lookup not at all, and only active experts count. A part with no gradient counts once.
"""

from keelrl.flops.devices import THEORETICAL_TFLOPS, get_theoretical_tflops, is_using_tf32, measure_matmul_tflops
from keelrl.flops.formula import FLOPSConfig, Formula, Part
from keelrl.flops.hf_config import get_hf_config
from keelrl.flops.tracker import FLOPTracker, convert_config_to_flops_config

__all__ = [
    "THEORETICAL_TFLOPS",
    "FLOPSConfig",
    "FLOPTracker",
    "Formula",
    "Part",
    "convert_config_to_flops_config",
    "get_hf_config",
    "get_theoretical_tflops",
    "is_using_tf32",
    "measure_matmul_tflops",
]

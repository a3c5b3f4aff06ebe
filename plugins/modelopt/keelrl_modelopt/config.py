"""The `modelopt` section of a policy's config."""

import attrs
from attrs import field

from keelrl.schema import KeyProblem, positive, require

DEFAULT_DATA = "cnn_dailymail"
PROMPTS = "prompts"
RANDOM = "random"


@attrs.frozen(kw_only=True)
class ModelOptConfig:
    """Quantize the policy, and train it quantization-aware."""

    quant_cfg: str | tuple[str, ...] = field(metadata={"path": True})
    """A ModelOpt config name such as FP8_DEFAULT_CFG, or a YAML file, or several to search among."""
    auto_quantize_bits: float | None = field(
        default=None, validator=require(lambda bits: 0 < bits < 16, "above 0 and below 16")
    )
    """Choose a format for each layer, so that a linear layer's weight has at most this many bits on average."""
    block_size: int | None = field(default=None, validator=positive)
    """Weights that share a range, in place of the format's own static blocks."""
    calib_data: str = field(default=DEFAULT_DATA, metadata={"path": True})
    """A hub data set, a text or JSONL file, `prompts` for the run's own, or `random` for a smoke test."""
    calib_size: int = field(default=512, validator=positive)
    """The most rows to calibrate on."""
    max_sample_length: int = field(default=1024, validator=positive)
    """A calibration row is cut after this many tokens."""
    batch_size: int = field(default=32, validator=positive)
    """The most rows in one calibration pass."""
    pre_quantized: str | None = field(default=None, metadata={"path": True})
    """Take the calibration from this folder: an export of a quantized policy, or of `keelrl quantize`."""
    weight_only_rollouts: bool = False
    """Accept a separate generator although the format quantizes activations, which that generator will not."""

    def __attrs_post_init__(self) -> None:
        if not self.format_names:
            raise KeyProblem("quant_cfg", "must name at least one format")
        if len(self.format_names) > 1 and self.auto_quantize_bits is None:
            raise KeyProblem("auto_quantize_bits", "a search among several formats needs this key")

    @property
    def format_names(self) -> tuple[str, ...]:
        return (self.quant_cfg,) if isinstance(self.quant_cfg, str) else self.quant_cfg

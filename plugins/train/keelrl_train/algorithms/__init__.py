"""What differs between algorithms: how rows become a step. The loop does everything else."""

from keelrl import ConfigError, PluginError, discovery
from keelrl_train.algorithms.base import Algorithm, Inputs, StepReport
from keelrl_train.algorithms.distillation import Distillation
from keelrl_train.algorithms.grpo import Grpo
from keelrl_train.algorithms.supervised import Dpo, Sft
from keelrl_train.config.sections import FAMILY
from keelrl_train.hookspecs import ALGORITHMS

__all__ = ["Algorithm", "Inputs", "StepReport", "make_algorithm"]


def make_algorithm(inputs: Inputs) -> Algorithm:
    """Check the data and the reward against the run's algorithm. No weights are loaded."""
    name = inputs.config.algorithm
    built_in: dict[str, type[Algorithm]] = {
        "sft": Sft,
        "dpo": Dpo,
        "distill": Distillation,
        **dict.fromkeys(FAMILY, Grpo),
    }
    kind = built_in.get(name) or discovery.load(ALGORITHMS, name)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise PluginError(f"The algorithm {name!r} is not a subclass of keelrl_train.Algorithm.")
    if inputs.config.teacher is not None and kind is not Distillation:
        if kind is not Grpo:
            raise ConfigError(f"teacher: the algorithm {name} has no use for one. Use distill, or grpo.")
        kind = Distillation
    if inputs.config.policy.head not in ("logprobs", kind.head):
        raise ConfigError(f"policy.head: the algorithm {name} trains no {inputs.config.policy.head} head.")
    for key in ("loss", "advantage"):
        if getattr(inputs.config, key) is not None and key not in kind.joints:
            raise ConfigError(f"{key}: the algorithm {name} has none to replace.")
    return kind(inputs)

"""The configuration of a run. The docstring under a field is its entry in the reference."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs
from attrs import field

from keelrl import PolicyConfig
from keelrl.schema import KeyProblem, non_negative, positive, require, structure_fields

share = require(lambda value: 0 <= value <= 1, "from 0 to 1")
counts = require(lambda values: len(values) > 0 and min(values) > 0, "a list of counts above 0")
user_code = require(lambda value: isinstance(value, str) or callable(value), "a name, `file.py:name` or a callable")

FAMILY: Mapping[str, Mapping[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "sampling_rounds": 4, "overlong_share": 0.2},
    "dr_grpo": {"scale": "none", "normalize": "constant"},
    "gspo": {"ratio": "sequence", "normalize": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "rloo": {"baseline": "leave_one_out", "scale": "none", "normalize": "constant"},
}
"""Each relative of GRPO is a set of defaults for the `grpo` section."""


@attrs.frozen(kw_only=True)
class DataConfig:
    """Where the rows come from, and how they become tokens."""

    train: str
    """A JSONL, JSON, CSV, TSV or Parquet file, or a hub data set such as `openai/gsm8k:main`."""
    eval: str | float | None = None
    """Held-out rows: another source, or a count or share to take off the end of `train`. None is no evaluation."""
    prompt_key: str = "prompt"
    """The column of prompts: strings, used as they are, or lists of chat messages."""
    answer_key: str = "answer"
    """The column that `exact` and `math` compare with. SFT learns it where there is no `completion`."""
    chat: bool = False
    """Make a string prompt a user's message, in the model's chat template."""
    system_prompt: str | None = None
    """A system message for every conversation that has none."""
    chat_template_kwargs: Mapping[str, Any] = field(factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Draw the training rows in a new order each epoch."""
    max_prompt_tokens: int | None = field(default=None, validator=positive)
    """The longest prompt to sample from: by default, any that leaves room for one new token."""
    overlong: Literal["error", "skip"] = "error"
    """What a row over the length limit does: stop the run, or be left out and counted. None is ever cut."""
    max_eval_rows: int | None = field(default=None, validator=positive)
    """Evaluate on only this many held-out rows, from the first."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.eval, int | float) and not (0 < self.eval < 1 or (self.eval >= 1 and self.eval % 1 == 0)):
            raise KeyProblem("eval", f"must be a source, a count of rows or a share below 1, not {self.eval}")


@attrs.frozen(kw_only=True)
class RewardConfig:
    """One term of the reward."""

    function: Any = field(validator=user_code)
    """`exact`, `math`, a plugin's reward, `path/to/file.py:name` or `module:name`. In Python, also the function."""
    weight: float = field(default=1.0, validator=require(math.isfinite, "a finite number"))
    """Multiplies this term in the sum."""
    label: str | None = None
    """Its name in the metrics, after `reward/`: by default, the function's."""
    threads: int = field(default=0, validator=non_negative)
    """Split each batch among this many concurrent calls, for a function that waits. 0 calls it in the main thread."""
    timeout_seconds: float = field(default=600.0, validator=positive)
    """The deadline for one batch. Missing it stops the run."""


@attrs.frozen(kw_only=True)
class EnvironmentConfig:
    """Something that answers the model, for episodes of several turns."""

    factory: Any = field(validator=user_code)
    """`path/to/file.py:name` or `module:name` of an `Environment` class. In Python, also the class."""
    options: Mapping[str, Any] = field(factory=dict)
    """Keywords for its constructor."""
    max_turns: int = field(default=4, validator=positive)
    """Replies of the model in one episode."""
    max_tokens: int | None = field(default=None, validator=positive)
    """Tokens after the prompt, the environment's included: by default, up to the model's limit."""


@attrs.frozen(kw_only=True)
class GrpoConfig:
    """The advantages and the loss of GRPO and its relatives. `algorithm` chooses the defaults."""

    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is taken from a reward: the mean of its group, or of the rest of its group."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides an advantage."""
    clip_low: float = field(default=0.2, validator=share)
    """The ratio to the old policy is clipped this far below 1."""
    clip_high: float | None = field(default=None, validator=non_negative)
    """And this far above: by default, `clip_low`."""
    ratio: Literal["token", "sequence"] = "token"
    """One ratio for each token, or their geometric mean for the whole response."""
    normalize: Literal["token", "sequence", "constant"] = "token"
    """Average over all tokens, or within each response first, or divide by responses times `max_new_tokens`."""
    kl_coef: float = field(default=0.0, validator=non_negative)
    """The weight of the KL divergence from the starting model. At 0 no reference model is kept."""
    entropy_coef: float = field(default=0.0, validator=non_negative)
    """The weight of a bonus for the mean entropy of a token."""
    updates_per_rollout: int = field(default=1, validator=positive)
    """Passes over each step's samples."""
    sampling_rounds: int = field(default=1, validator=positive)
    """Dynamic sampling: draw up to this many batches of prompts a step, to replace groups whose rewards are equal."""
    overlong_share: float = field(default=0.0, validator=share)
    """Over this last share of `max_new_tokens`, a penalty on the reward grows from 0 to 1."""
    mask_truncated: bool = False
    """Leave responses that hit a length limit out of the loss."""
    importance_cap: float | None = field(default=None, validator=positive)
    """Weigh a token by the trainer's probability over the sampler's, up to this. By default 2 if async, else off."""
    max_staleness: int = field(default=0, validator=non_negative)
    """Async RL: sample while training, with weights up to this many steps old. Needs `policy.generation.backend`."""


@attrs.frozen(kw_only=True)
class DpoConfig:
    """Direct preference optimization."""

    beta: float = field(default=0.1, validator=positive)
    """Scales the margin. A higher one keeps the model closer to where it started."""


@attrs.frozen(kw_only=True)
class ClusterConfig:
    """Workers on Ray."""

    bundle_ct_per_node_list: tuple[int, ...] = field(validator=counts)
    """The number of ranks on each node."""
    generator_bundle_ct_per_node_list: tuple[int, ...] | None = field(default=None, validator=counts)
    """Ranks that a separate generator has to itself. By default it shares the policy's."""
    address: str | None = None
    """A running Ray cluster to join, or `auto`. By default a private one is started on this machine."""


@attrs.frozen(kw_only=True, init=False)
class TrainConfig:
    """Everything that defines a run. Sections may be given as dicts."""

    algorithm: Literal["grpo", "dapo", "dr_grpo", "gspo", "rloo", "sft", "dpo"] = "grpo"
    """The first five differ only in their defaults for `grpo`."""
    backend: str = "dtensor"
    """The training backend."""
    policy: PolicyConfig
    """The model, its optimizer and its sampling."""
    cluster: ClusterConfig | None = None
    """Where the workers run: by default, one in this process."""
    data: DataConfig
    """The training and held-out rows."""
    reward: tuple[RewardConfig, ...] = ()
    """One function, or a list of terms to add up. With SFT and DPO it only scores held-out generations."""
    environment: EnvironmentConfig | None = None
    """Makes episodes multi-turn. Its rewards are added to those of `reward`."""
    steps: int = field(default=100, validator=positive)
    """Training steps. The data is cycled through as often as needed."""
    prompts_per_step: int = field(default=8, validator=positive)
    """Rows of data in one step: prompts, SFT examples or DPO pairs."""
    samples_per_prompt: int = field(default=8, validator=positive)
    """Responses in each of GRPO's groups."""
    grpo: GrpoConfig = field(factory=GrpoConfig)
    """Options of GRPO and its relatives."""
    dpo: DpoConfig = field(factory=DpoConfig)
    """Options of DPO."""
    seed: int = field(default=1234, validator=require(lambda seed: 0 <= seed < 2**32, "from 0 to 2**32 - 1"))
    """Seeds the order of the data, sampling and rewards. It and `policy.seed` are each the other's default."""
    output_dir: str = field(default="runs/latest", validator=require(bool, "a folder's path"))
    """The run's folder. Running again with the same one resumes."""
    eval_every: int | None = field(default=None, validator=positive)
    """Steps between evaluations. There is always one before training and one after."""
    checkpoint_every: int | None = field(default=50, validator=positive)
    """Steps between checkpoints; the last step is saved too. With None, only a run that is stopped saves one."""
    keep_checkpoints: int = field(default=2, validator=positive)
    """How many of the newest checkpoints stay on disk."""
    max_restarts: int = field(default=2, validator=non_negative)
    """How often failed workers are started again from the last checkpoint."""
    saved_samples: int = field(default=32, validator=non_negative)
    """Completions of each step that go to `samples.jsonl`."""
    trackers: tuple[str, ...] = ()
    """Where else the metrics go: `tensorboard`, `wandb`."""

    def __init__(self, **keys: Any) -> None:
        if "reward" in keys:
            keys["reward"] = _reward_terms(keys["reward"])
        if isinstance(keys.get("environment"), str) or callable(keys.get("environment")):
            keys["environment"] = {"factory": keys["environment"]}
        if isinstance(keys.get("grpo", {}), Mapping):
            keys["grpo"] = {**FAMILY.get(str(keys.get("algorithm")), {}), **keys.get("grpo", {})}
        arguments = structure_fields(keys, TrainConfig)
        arguments.setdefault("seed", arguments["policy"].seed)
        if isinstance(keys["policy"], Mapping) and "seed" not in keys["policy"]:
            arguments["policy"] = attrs.evolve(arguments["policy"], seed=arguments["seed"])
        self.__attrs_init__(**arguments)

    @classmethod
    def from_dict(cls, keys: Mapping[str, Any]) -> Self:
        return cls(**{str(key): value for key, value in keys.items()})


def _reward_terms(reward: Any) -> list[Any]:
    terms = [] if reward is None else reward if isinstance(reward, list | tuple) else [reward]
    return [term if isinstance(term, Mapping | RewardConfig) else {"function": term} for term in terms]

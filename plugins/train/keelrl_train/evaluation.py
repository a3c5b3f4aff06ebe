"""Open a model, a run or a checkpoint. `keelrl eval` measures its accuracy and pass@k."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from keelrl import ConfigError, Policy, discovery
from keelrl.schema import suggest
from keelrl.toolkit.hf import Pretrained
from keelrl_train.config.files import apply_overrides
from keelrl_train.config.loading import merge, read_keys
from keelrl_train.config.sections import RewardConfig, TrainConfig
from keelrl_train.data.dataset import open_held_out
from keelrl_train.data.rendering import Renderer
from keelrl_train.rollout.agents import ChatModel
from keelrl_train.rollout.episodes import succeeded
from keelrl_train.rollout.measuring import pass_at, play_all, term_means
from keelrl_train.rollout.rewards.styles import Progress
from keelrl_train.rollout.task import Task
from keelrl_train.run.checkpoints import STATE
from keelrl_train.run.record import Record
from keelrl_train.run.workers import require_plugins, start_clusters

LOGGER = logging.getLogger("keelrl.train")

SERVED_REPLY_TOKENS = 4096
_EXPORTS = ("final", "best")
_KEPT_FOR_AN_EXPORT = ("generation", "max_total_sequence_length", "precision", "trust_remote_code")


def evaluate(
    model: str | os.PathLike[str],
    /,
    *overrides: str,
    source: str | os.PathLike[str] | None = None,
    samples: int = 1,
    threshold: float = 1.0,
    term: str | None = None,
    **keys: Any,
) -> dict[str, float]:
    """Return `accuracy`, `pass@k`, and the means of `reward` and its terms, on the rows of `source` or `data.eval`.

    `model` is a hub name, a model's folder, a config file, or a run's folder, `final` or checkpoint. A config or a
    run brings its settings, which `overrides` and `keys` change. One sample is greedy. A sample is correct if its
    reward reaches `threshold`, or else the unweighted score of the `term` that is named.
    """
    if samples < 1:
        raise ConfigError(f"samples must be 1 or more, not {samples}.")
    settings, checkpoint = _settings(os.fspath(model), overrides)
    settings = merge(settings, keys)
    if source is not None:
        settings = merge(settings, {"data": {"train": source, "eval": source}})
    if not isinstance(settings.get("data"), Mapping) or settings["data"].get("eval") is None:
        raise ConfigError("There is nothing to evaluate on. Name the rows with --data, or with data.eval.")
    config = _config(settings)
    held_out, pretrained = open_held_out(config.data), Pretrained.open(config.policy)
    renderer = Renderer.of(pretrained, config.data)
    reward = config.reward if config.reward or config.is_multi_turn else [RewardConfig(function="exact")]
    progress = Progress()
    task = Task(held_out, renderer, pretrained.max_length, reward, config, progress)
    labels = [one.label for one in task.reward.terms]
    if term is not None and term.partition("/")[0] not in labels and term not in labels and not config.is_multi_turn:
        raise _no_such_term(term, labels)
    with _sampling_policy(config, checkpoint, renderer) as policy, closing(task):
        progress.policy = policy
        groups = [succeeded(group) for group in play_all(policy, task, samples, config.seed)]

    terms = term_means((episode for group in groups for episode in group), "reward/")
    if term is not None and f"reward/{term}" not in terms:
        raise _no_such_term(term, [name.removeprefix("reward/") for name in terms])
    if term is None and len(terms) > 1:
        LOGGER.warning("Accuracy goes by the sum of the reward's terms. --term names the one that decides.")
    deciding = rewards = [[episode.reward for episode in group] for group in groups]
    if term is not None:
        deciding = [[episode.reward_terms.get(term, -math.inf) for episode in group] for group in groups]
    correct = [sum(score >= threshold for score in group) for group in deciding]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "rows": len(rewards),
        "skipped_rows": len(task.prompts) - len(rewards),
        "samples": samples,
        "reward": fmean(map(fmean, filter(None, rewards))),
        **terms,
        "accuracy": fmean(correct) / samples,
        **{f"pass@{k}": fmean(pass_at(k, samples, count) for count in correct) for k in ks},
    }


@contextmanager
def open_model(model: str | os.PathLike[str], /, *overrides: str) -> Iterator[tuple[ChatModel, Policy]]:
    """Start whatever `evaluate` takes as its `model`, for sampling alone."""
    settings, checkpoint = _settings(os.fspath(model), overrides)
    if "data" not in settings:  # It is no run, so nothing says how long its replies are.
        settings = merge({"policy": {"generation": {"max_new_tokens": SERVED_REPLY_TOKENS}}}, settings)
    config = _config(settings)
    pretrained = Pretrained.open(config.policy)
    renderer = Renderer.of(pretrained, config.data)
    with _sampling_policy(config, checkpoint, renderer) as policy:
        yield ChatModel(os.fspath(model), renderer, pretrained.max_length, config.policy.generation), policy


def _config(settings: Mapping[str, Any]) -> TrainConfig:
    config = TrainConfig.from_dict(merge({"data": {"train": ""}}, settings))
    require_plugins(config)
    return config


@contextmanager
def _sampling_policy(config: TrainConfig, checkpoint: Path | None, renderer: Renderer) -> Iterator[Policy]:
    keywords = {"weights_path": checkpoint, "init_optimizer": False, "init_reference_model": False}
    with (
        start_clusters(config) as clusters,
        clusters.start_policy(1, "logprobs", renderer.template_stop_ids, **keywords) as policy,
    ):
        yield policy


def _no_such_term(term: str, known: Sequence[str]) -> ConfigError:
    return ConfigError(f"term: the reward has no term {term!r}. {suggest(term, known)}")


def _settings(model: str, overrides: Sequence[str]) -> tuple[Mapping[str, Any], Path | None]:
    """Return the config keys that go with `model`, and the trained weights to load over `policy.model_name`."""
    path = Path(model).expanduser()
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        return read_keys(path, overrides), None
    path = path.resolve()
    run = path.parent.parent if (path / STATE).is_file() else path.parent if path.name in _EXPORTS else path
    record = Record.read(run)
    if record is None:
        return apply_overrides({"policy": {"model_name": model}}, overrides), None
    if (path / STATE).is_file():
        return apply_overrides(dict(record.config), overrides), path
    # A run that was given more steps still has the export of its earlier end.
    export = run / "final" if path == run else path
    if not export.is_dir() or (path == run and record.finished_step is None):
        raise ConfigError(f"The run in {run} is not finished. Name a folder in {run / 'checkpoints'} instead.")
    policy = _exported(record.config["policy"], str(export))
    return apply_overrides({**record.config, "cluster": None, "policy": policy}, overrides), None


def _exported(policy: Mapping[str, Any], final: str) -> dict[str, Any]:
    """Return the policy keys of a run's export. It runs on one rank, and its weights hold any adapters."""
    keys = {key: policy[key] for key in _KEPT_FOR_AN_EXPORT} | {"model_name": final}
    for sections in discovery.hooks().keelrl_export_sections(keys=policy, folder=final):
        keys |= sections
    return keys

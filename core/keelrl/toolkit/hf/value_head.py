"""A value head in a model's files: the `score` layer of transformers' classes for sequence classification."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keelrl.errors import ModelError
from keelrl.toolkit.hf.weights import load_pretrained, pretrained_shapes
from keelrl.toolkit.parallel.shards import Shard

VALUE_WEIGHT = "score.weight"
"""The name of a value head's one row of weights."""


def load_value_head(folder: Path, shards: Iterable[Shard]) -> None:
    """Fill the head's shards from a classifier's files. On a language model, values start at 0."""
    stored = pretrained_shapes(folder)
    if "score.bias" in stored or stored.get(VALUE_WEIGHT, (1,))[0] != 1:
        raise ModelError(f"The classifier in {folder} is no value head, which has one output and no bias.")
    if VALUE_WEIGHT in stored:
        return load_pretrained(folder, shards)
    for shard in shards:
        shard.data.zero_()
    return None


def as_classifier(hf_config: Any) -> None:
    """Change a config so that its folder loads with `AutoModelForSequenceClassification`."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    hf_config.num_labels = 1
    if hf_config.model_type in CLASSES:
        hf_config.architectures = [CLASSES[hf_config.model_type]]

"""What this plugin offers to keelrl."""

from collections.abc import Mapping
from typing import Any

from keelrl import hookimpl

_OF_THE_CLUSTER = ("tensor_parallel_size", "gpu_memory_utilization")


@hookimpl
def keelrl_generators() -> dict[str, str]:
    return {"vllm": "keelrl_vllm.generator:VllmGeneration"}


@hookimpl
def keelrl_config_sections() -> dict[str, str]:
    return {"vllm": "keelrl_vllm.config:VllmConfig"}


@hookimpl
def keelrl_export_sections(keys: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """An export is opened on one device that the policy shares, so what suited the run's cluster is left out."""
    if "vllm" not in keys:
        return {}
    return {"vllm": {key: value for key, value in keys["vllm"].items() if key not in _OF_THE_CLUSTER}}

"""Every workaround for megatron-core, each with the versions that it is for and why."""

import dataclasses
import functools
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from keelrl import device
from keelrl_megatron.compat import cpu


@functools.cache
def prepare_megatron() -> None:
    """Make megatron-core work on this machine. It is quickest before Megatron's first import, and works after it."""
    if not device.has_cuda():
        cpu.enable()
    # 0.16.1 warns of its own default, and gives advice on Transformer Engine's attention, which packs do not use.
    warnings.filterwarnings("ignore", "full scope is deprecated|If you are using transformer_engine", module="megatron")
    if find_spec("transformer_engine") is None:
        # 0.16.1 takes its own placeholders for Transformer Engine, and calls them.
        _set("transformer.moe.moe_utils", "te_general_gemm", None)
        _set("transformer.multi_latent_attention", "HAVE_TE", False)


def has_transformer_engine() -> bool:
    return device.has_cuda() and find_spec("transformer_engine") is not None


def submodules_of(spec: Any) -> Any:
    """Return the parts of an MLP's spec, which is a `ModuleSpec` in 0.16.1 and a `functools.partial` in 0.21."""
    return spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules


def with_module(spec: Any, module: type) -> Any:
    """Return a spec of either kind that builds `module` from the same parts."""
    if isinstance(spec, functools.partial):
        return functools.partial(module, **spec.keywords)
    return dataclasses.replace(spec, module=module)


def process_groups() -> list[Any]:
    """List the groups that Megatron made for this rank. Up to 0.21 it forgets them without destroying them."""
    made = import_module("megatron.core.parallel_state")._global_process_group_list
    return [group for group in made or () if group is not None]


def dismantle(chunk: Any) -> None:
    """Let a DDP wrapper be freed. Up to 0.21 its hooks close a cycle through autograd, which Python cannot collect."""
    chunk.grad_accs.clear()
    del chunk.module


def _set(module: str, name: str, value: object) -> None:
    setattr(import_module(f"megatron.core.{module}"), name, value)

"""Compute in float32 with weights that are held in bfloat16, so that the probe's verdict owes nothing to rounding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from keelrl.toolkit.modules import shadowing


@contextmanager
def in_float32(root: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Widen one block at a time, after FSDP has gathered it. Of an embedding, only the rows that are looked up."""
    inside = {module for block in blocks for module in block.modules()}
    outer = [module for module in root.modules() if module not in inside]
    with ExitStack() as hooks:
        for block in blocks:
            _widen_during_calls(block, list(block.modules()), hooks)
        _widen_during_calls(root, [module for module in outer if not isinstance(module, nn.Embedding)], hooks)
        for module in outer:
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(lambda _module, _ids, rows: rows.float()))
        yield


def _widen_during_calls(unit: nn.Module, modules: Sequence[nn.Module], hooks: ExitStack) -> None:
    call = hooks.enter_context(ExitStack())

    def widen(*_: Any) -> None:
        weights = ((each, *named) for each in modules for named in each.named_parameters(recurse=False))
        call.enter_context(shadowing((owner, name, weight.float()) for owner, name, weight in weights))

    hooks.enter_context(unit.register_forward_pre_hook(widen))
    hooks.enter_context(unit.register_forward_hook(lambda *_: call.close(), prepend=True, always_call=True))

"""What a layer does between its matmuls, in few operators. Under `compile` each part is a graph of its own."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from keelrl.toolkit.fusion import compiled, gated, rms_norm, rotate


class CompiledRMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        # The stride of Megatron's batch of one varies with the layer, and would be compiled for.
        return compiled(rms_norm)(x.squeeze(1), weight=self.weight, eps=self.eps).unsqueeze(1)


class GatedMLP(MLP):  # type: ignore[misc]
    """Megatron's MLP, where that is a plain gated one."""

    def forward(self, hidden_states: Tensor, **_unused: object) -> Any:
        both, bias = self.linear_fc1(hidden_states)
        middle = compiled(gate, self.config.compiled)(both, bias=bias, activation=self.config.activation_func)
        return self.linear_fc2(middle)


def is_plain_gate(config: Any) -> bool:
    return config.gated_linear_unit and config.activation_func_clamp_value is None and not config.glu_linear_offset


def gate(both: Tensor, *, bias: Tensor | None, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """`both` has the gate's features, and then the up projection's."""
    return gated(*(both if bias is None else both + bias).chunk(2, -1), activation=activation)


def turn(heads: Tensor, table: Tensor, *, adjacent: bool, leads: bool) -> Tensor:
    """Rotate the first or the last features of each head, as many as `table` is for."""
    width = 2 * table.shape[-1]
    start = 0 if leads else heads.shape[-1] - width
    if not (start or adjacent):
        return rotate(heads, table)
    before, turned, after = heads.split([start, width, heads.shape[-1] - start - width], -1)
    if adjacent:  # Queries and keys are reordered alike, which changes no product of them.
        turned = turned.unflatten(-1, (-1, 2)).mT.flatten(-2)
    return torch.cat([before, rotate(turned, table), after], -1)

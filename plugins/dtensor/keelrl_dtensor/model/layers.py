"""A decoder layer as two functions of tensors, before its attention and after it. They know nothing of transformers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keelrl.toolkit.cpu import linear
from keelrl.toolkit.fusion import compiled, gated, rms_norm, rotate


class Matmul(NamedTuple):
    """Linear layers that take the same input, as one."""

    weight: Tensor
    bias: Tensor | None
    widths: tuple[int, ...]
    adapter: tuple[Tensor, Tensor] | None
    """LoRA's A, one below the other, and B, scaled and along a diagonal."""

    def __call__(self, states: Tensor) -> Sequence[Tensor]:
        output = linear(states, self.weight, self.bias)
        if self.adapter is not None:
            output = torch.addmm(output, linear(states, self.adapter[0]), self.adapter[1].T)
        return output.split_with_sizes(self.widths, -1) if len(self.widths) > 1 else (output,)


Projection = tuple[Matmul | Callable[[Tensor], Sequence[Tensor]], ...]
"""The calls that make the outputs of some linear layers: one `Matmul`, or more where they cannot be joined."""


def project(projection: Projection, states: Tensor) -> list[Tensor]:
    return [output for part in projection for output in part(states)]


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    compile: bool

    def __call__(self, states: Tensor) -> Tensor:
        normed = compiled(rms_norm, self.compile)(states, weight=self.weight, eps=self.eps)
        return normed.to(states.dtype)


class GatedMLP(NamedTuple):
    gate_and_up: Projection
    down: Projection
    activation: Callable[[Tensor], Tensor]
    compile: bool

    def __call__(self, states: Tensor) -> Tensor:
        gate, up = project(self.gate_and_up, states)
        return project(self.down, compiled(gated, self.compile)(gate, up, activation=self.activation))[0]


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Projection
    head_dim: int
    head_norm: Norm | None
    """Of queries and keys at once, with a row of weights for each head."""
    output: Projection
    output_norm: Norm | None
    mlp_norm: Norm
    mlp: GatedMLP | Callable[[Tensor], Tensor]
    mlp_output_norm: Norm | None
    compile: bool


def before_attention(states: Tensor, rotation: Tensor, *, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values of `states [T, hidden]`, each as `[T, heads, head_dim]`."""
    parts = project(layer.qkv, layer.attention_norm(states))
    query, key, value = (part.unflatten(1, (-1, layer.head_dim)) for part in parts)
    heads = torch.cat([query, key], 1)
    if layer.head_norm is not None:
        heads = layer.head_norm(heads)
    heads = compiled(rotate, layer.compile)(heads, rotation).to(value.dtype)
    query, key = heads.split_with_sizes([query.shape[1], key.shape[1]], 1)
    return query, key, value


def after_attention(states: Tensor, attended: Tensor, *, layer: Layer) -> Tensor:
    """Return `[1, T, hidden]`, as a tensor of its own: FSDP warns of a layer that returns a view."""
    (output,) = project(layer.output, attended)
    states = states + (output if layer.output_norm is None else layer.output_norm(output))
    output = layer.mlp(layer.mlp_norm(states))
    return states[None] + (output if layer.mlp_output_norm is None else layer.mlp_output_norm(output))

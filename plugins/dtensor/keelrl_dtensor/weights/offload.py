"""`cpu_offload` on one device, where there is no FSDP to do it.

The device holds the model in the compute type. The float32 weights are in host memory, each gradient joins them there
as soon as the backward pass has it, and the optimizer steps there.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import attrs
import torch
from torch import Tensor

from keelrl import device
from keelrl_dtensor.weights.weight import Weight


def with_masters(weights: Sequence[Weight]) -> list[Weight]:
    return [
        attrs.evolve(weight, master=device.empty_on_host(weight.tensor.shape, torch.float32))
        if weight.tensor.requires_grad
        else weight
        for weight in weights
    ]


@torch.no_grad()
def refresh(weights: Sequence[Weight]) -> None:
    """Send the masters to the device, in the type that they have there."""
    for weight in weights:
        if weight.master is not None:
            weight.tensor.copy_(weight.master.to(weight.tensor.dtype))


@contextmanager
def gradients_to_host(weights: Sequence[Weight]) -> Iterator[None]:
    with ExitStack() as hooks:
        for weight in weights:
            if weight.master is not None:
                move = partial(_move_gradient, weight.master)
                hooks.enter_context(weight.tensor.register_post_accumulate_grad_hook(move))
        yield


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    gradient, parameter.grad = device.to_host(parameter.grad), None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)

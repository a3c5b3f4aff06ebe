"""On a CPU, have a model's linear layers use the toolkit's faster route."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from keelrl.toolkit.cpu.matmul import linear
from keelrl.toolkit.cpu.tuning import tunes_for_cpu


@contextmanager
def tuned_linears(model: nn.Module) -> Iterator[None]:
    """Only for the length of a pass, so that model transforms meet ordinary layers."""
    modules = model.modules() if tunes_for_cpu() else ()
    plain = [module for module in modules if type(module) is nn.Linear and "forward" not in vars(module)]
    for layer in plain:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in plain:
            del vars(layer)["forward"]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)

"""A linear layer by the fastest route on this CPU. On a GPU, or with `KEELRL_CPU_TUNING=0`, it is torch's own."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from keelrl.toolkit.cpu.tuning import tunes_for_cpu

_FEW_ROWS = 64
_SMALL_WEIGHT = 1 << 16


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`."""
    if weight.numel() < _SMALL_WEIGHT or not input.numel() or not tunes_for_cpu():
        return torch.nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    if 1 < len(rows) <= _FEW_ROWS and weight.is_contiguous() and not torch.is_grad_enabled():
        # BLAS repacks its right operand in every call, so the small one goes there. A copy of 3 dimensions is threaded.
        output = _product(weight, rows).T[None].contiguous()
    else:
        output = _product(rows, weight)
    output = output.view(*input.shape[:-1], -1)
    return output if bias is None else output + bias.to(output.dtype)


@cache
def onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors. This is a rule and not a timing, so that runs repeat exactly."""
    capabilities = torch.cpu.get_capabilities()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    libraries = libraries and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # Private, so it may go.
    return bool(libraries and capabilities.get("avx512_f") and "AMD" in capabilities.get("cpu_name", ""))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    exact = left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (exact and onednn_is_faster()):
        return left @ right.T
    if torch.is_grad_enabled():
        product: Tensor = _WithOneDnn.apply(left, right)  # type: ignore[no-untyped-call]
        return product
    return _onednn(left, right)


@cache
def _keep_few_kernels() -> None:
    """oneDNN and torch each keep 1,024, of half a megabyte, and nearly every micro-batch has a new length."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    _keep_few_kernels()
    dense = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense, None, "none", [], "")
    return product


class _WithOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        needs_left, needs_right = context.needs_input_grad
        context.save_for_backward(left if needs_right else None, right if needs_left else None)
        return _onednn(left, right)

    @staticmethod
    def backward(context: Any, by_product: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = context.saved_tensors
        return (
            None if right is None else _onednn(by_product, right.T),
            None if left is None else _onednn(by_product.T, left.T),
        )

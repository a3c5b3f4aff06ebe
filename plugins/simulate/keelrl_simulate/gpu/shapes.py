"""Run an operator on shapes alone: its tensors are on the meta device, and reading one gives ones.

Small tensors that depend on no weight keep their numbers, so that lengths, positions and offsets stay true.
"""

from typing import Any

import torch
from torch import Tensor

from keelrl import ModelError
from keelrl_simulate.gpu import kernels
from keelrl_simulate.gpu.operators import Operator, map_tensors, tensors_in

SMALL = 1 << 20
"""The most elements of a tensor that keeps its numbers."""
_META = torch.device("meta")

# Most meta kernels are slow Python, and every layer repeats them. This holds an empty result for each call seen.
_results: dict[Any, Any] = {}


def compute(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.is_view:
        return operator.call(*args, **kwargs)
    known = not any(tensor.is_meta for tensor in tensors_in(args, kwargs))
    if operator.collective:
        return operator.call(*args, **kwargs) if known else _skipped_collective(operator, args)
    if known and (operator.writes or operator.returns_scalar or _shape_needs_values(operator, args)):
        return kernels.compute(operator, args, kwargs)
    if operator.returns_scalar:  # Ones are finite, valid as ids, and safe to divide by.
        return torch.ones((), dtype=args[0].dtype).item() if operator.name == "_local_scalar_dense" else True

    result = _on_meta(operator, args, kwargs)
    if operator.name == "copy_" and not args[0].is_meta:
        args[0].fill_(1)
    if known and all(_keeps_numbers(operator, tensor) for tensor in tensors_in(result)):
        result = kernels.compute(operator, args, kwargs)
        return result.zero_() if operator.allocates_only else result
    return result


def _keeps_numbers(operator: Operator, tensor: Tensor) -> bool:
    return tensor.numel() <= SMALL and not (operator.allocates_only and tensor.is_floating_point())


def _shape_needs_values(operator: Operator, args: Any) -> bool:
    return operator.shape_from_values or (operator.indexes and any(i.dtype == torch.bool for i in tensors_in(args[1])))


def _on_meta(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if _shape_needs_values(operator, args):
        return _with_dynamic_shape(operator, args, kwargs)
    if operator.name == "histc":  # Its meta kernel takes integers only from CUDA.
        return torch.empty(operator.named(args, kwargs)["bins"], dtype=args[0].dtype, device=_META)
    if operator.name == "_grouped_mm" and args[0].dtype == torch.float32:  # CUDA has this, but its meta kernel not.
        left, right, ends = args[0], args[1], operator.named(args, kwargs).get("offs")
        groups = [] if left.ndim != right.ndim else [len(left if ends is None else ends)]
        return torch.empty(*groups, left.shape[-2], right.shape[-1], device=_META)
    in_place = operator.name.endswith("_") and torch.Tag.inplace_view not in operator.call.tags
    if operator.writes and not in_place:  # It may change a tensor's layout, or write to `out`.
        return operator.call(*map_tensors(_to_meta, args), **map_tensors(_to_meta, kwargs))
    key = operator, _signature(args), _signature(list(kwargs.items()))
    if key not in _results:
        options = map_tensors(_to_meta, kwargs) | ({"device": _META} if "device" in kwargs else {})
        result = operator.call(*map_tensors(_to_meta, args), **options)
        _results[key] = map_tensors(_alike, result)
    if in_place:
        return None if _results[key] is None else args[0]
    return map_tensors(_alike, _results[key])


def _with_dynamic_shape(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.indexes and operator.name != "index":  # Writing through a mask changes no shape.
        return args[0] if operator.writes else _alike(args[0])
    try:
        return operator.call(*((_to_meta(args[0]), *args[1:]) if operator.indexes else args), **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        raise ModelError(
            f"This job cannot run on shapes alone: the size of the result of {operator.name} depends on the numbers."
        ) from error


def _skipped_collective(operator: Operator, args: Any) -> Any:
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return (args[0], work) if len(operator.call._schema.returns) == 2 else work


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else _alike(tensor)


def _alike(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(each) for each in value])
    return type(value), value  # 1 equals 1.0, but gives a result of another type.

"""What the device needs to know of torch's operators and their arguments."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import attrs
import torch
from torch import Tensor

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SCALAR_READS = {"_local_scalar_dense", "equal", "allclose"}


@attrs.frozen(kw_only=True, eq=False)
class Operator:
    call: Any
    name: str
    is_view: bool
    """Whether its result shares its input's memory."""
    allocates_only: bool
    indexes: bool
    """Whether its second argument is a list of indices."""
    returns_scalar: bool
    shape_from_values: bool
    writes: bool
    collective: bool
    composite: bool
    """Whether torch defines it by other operators. Only under inference mode does such a one reach a device."""

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return all arguments by name, with the defaults that the dispatcher leaves out."""
        declared = self.call._schema.arguments
        given = dict(zip((argument.name for argument in declared), args, strict=False))
        return {argument.name: argument.default_value for argument in declared} | given | kwargs


@cache
def describe(op: Any) -> Operator:
    name = op.overloadpacket.__name__
    return Operator(
        call=op,
        name=name,
        is_view=op.is_view or name == "_unsafe_view",
        allocates_only=name in _ALLOCATIONS,
        indexes=name in _INDEXING,
        returns_scalar=name in _SCALAR_READS,
        shape_from_values=torch.Tag.dynamic_output_shape in op.tags and name not in _INDEXING,
        writes=op._schema.is_mutable,
        collective=op.namespace == "c10d",
        composite=op.namespace == "aten"
        and name != "_fused_rms_norm"
        and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each tensor in an operator's arguments. torch's pytree costs more than most operators."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(change, each) for each in value]
    if isinstance(value, tuple):
        return tuple([map_tensors(change, each) for each in value])
    if isinstance(value, dict):
        return {key: map_tensors(change, each) for key, each in value.items()}
    return value


def tensors_in(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, values)
    return found

"""Leading dimensions of a call: broadcasting them, and flattening them to the one that a back end accepts."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pdavi_fast.backends.protocol import Call, get_accumulator_dtype

Outputs = TypeVar("Outputs")

# The number of trailing dimensions of each tensor field that are not batch dimensions.
_ENTRY_DIMENSIONS = {"x": 2, "y": 2, "values": 2, "x_weight": 1, "y_weight": 1, "scales": 1}


def run_batched(operator: Callable[[Any], Outputs], call: Call[Outputs]) -> Outputs:
    """Run `operator` once on a `call` whose tensors have any leading dimensions that broadcast."""
    fields: Any = call
    tensors = {name: value for name, value in zip(fields._fields, call, strict=True) if isinstance(value, Tensor)}
    batch_shape = _broadcast_batch_shapes(tensors)
    if not batch_shape:
        return operator(call)
    batch_size = 1
    for size in batch_shape:
        batch_size *= size
    flattened = {}
    for name, tensor in tensors.items():
        if tensor.shape[: -_ENTRY_DIMENSIONS[name]] != batch_shape:
            tensor = tensor.expand(*batch_shape, *tensor.shape[-_ENTRY_DIMENSIONS[name] :])
        flattened[name] = tensor.flatten(0, len(batch_shape) - 1)
    call = type(fields)(*[flattened.get(name, value) for name, value in zip(fields._fields, call, strict=True)])
    outputs: Any
    if batch_size == 0:
        outputs = call.allocate_outputs()
        first = build_connected_zeros(outputs[0].shape, *flattened.values()).to(outputs[0].dtype)
        outputs = type(outputs)(first, *outputs[1:])
    else:
        outputs = operator(call)
    if len(batch_shape) == 1:
        return outputs
    return type(outputs)(*[output.unflatten(0, batch_shape) for output in outputs])


def _broadcast_batch_shapes(tensors: dict[str, Tensor]) -> tuple[int, ...]:
    # torch.broadcast_shapes takes tens of microseconds, and its error does not name the argument.
    result: tuple[int, ...] = ()
    for name, tensor in tensors.items():
        shape = tuple(tensor.shape[: -_ENTRY_DIMENSIONS[name]])
        rank = max(len(shape), len(result))
        sizes = list(zip((1,) * (rank - len(shape)) + shape, (1,) * (rank - len(result)) + result, strict=True))
        if any(size != other and size != 1 and other != 1 for size, other in sizes):
            raise ValueError(f"{name} has the leading dimensions {shape}, which do not broadcast with {result}")
        result = tuple(other if size == 1 else size for size, other in sizes)
    return result


def build_connected_zeros(shape: tuple[int, ...] | torch.Size, x: Tensor, *others: Any) -> Tensor:
    """Return zeros in x's accumulator dtype, whose backward pass gives `x` and each tensor in `others` zeros."""
    zero = sum(tensor[:0].sum() for tensor in (x, *others) if isinstance(tensor, Tensor))
    dtype = get_accumulator_dtype(x)
    return (x.new_zeros(shape, dtype=dtype) + zero).to(dtype)

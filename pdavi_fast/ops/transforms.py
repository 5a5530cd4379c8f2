"""`torch.func` and forward-mode rules for a function that needs ordinary tensors.

Each rule is again such a function, written with ordinary autograd. So transforms nest to any depth. At the innermost
level a first derivative comes from the fused kernels, and a higher one from `higher_order`, in bounded memory.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]


@dataclass(frozen=True)
class TensorFunction:
    """A function from tensors to a tuple of tensors.

    Attributes:
        run: the function.
        differentiable_count: the number of leading outputs that have derivatives.
        batched: whether `run` accepts leading dimensions that all inputs share, and treats their entries separately.
        is_operator: whether `run` handles transforms and autograd itself, so that a rule can call it directly.
    """

    run: Function
    differentiable_count: int
    batched: bool
    is_operator: bool = False


class OpaqueFunction(torch.autograd.Function):
    """`apply(function, *tensors)` is `function.run(*tensors)`, with a rule for each transform.

    After a graph break, torch.compile would compile the frames inside a rule, where no transform is visible. The rules
    differentiate those frames again, which compiled code does not support, so compilation is disabled in them.
    """

    @staticmethod
    @torch._disable_dynamo
    def forward(function: TensorFunction, *tensors: Tensor) -> Tensors:
        return function.run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.function, *tensors = inputs
        constants = output[ctx.function.differentiable_count :]
        ctx.constant_count = len(constants)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, tensors = ctx.function, ctx.saved_tensors
        input_indices = [index for index, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        defined = _index_defined(cotangents[: function.differentiable_count])
        if not defined:
            return (None,) * (1 + len(tensors))
        run = functools.partial(_compute_vjp, function.run, input_indices, list(defined))
        vjp = TensorFunction(run, len(input_indices), function.batched)
        gradients = dict(zip(input_indices, OpaqueFunction.apply(vjp, *tensors, *defined.values()), strict=True))
        return None, *map(gradients.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, constants = ctx.function, (None,) * ctx.constant_count
        if not function.differentiable_count:
            return constants
        defined = _index_defined(tangents[1:])
        run = functools.partial(_compute_jvp, function.run, list(defined), function.differentiable_count)
        jvp = TensorFunction(run, function.differentiable_count, function.batched)
        return *OpaqueFunction.apply(jvp, *ctx.saved_tensors, *defined.values()), *constants

    @staticmethod
    @torch._disable_dynamo
    def vmap(info: Any, in_dims: tuple[Any, ...], function: TensorFunction, *tensors: Tensor) -> tuple[Tensors, int]:
        run = function.run if function.is_operator else functools.partial(OpaqueFunction.apply, function)
        batches = move_batch_dimensions(tensors, in_dims[1:], info.batch_size)
        if function.batched:
            return run(*batches), 0
        check_vmap_batch_size(info.batch_size)
        results = [run(*entry) for entry in zip(*(batch.unbind() for batch in batches), strict=True)]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def check_vmap_batch_size(batch_size: int) -> None:
    """Raise ValueError if a loop over the batch would have no entry from which to take the shapes of the outputs."""
    if batch_size == 0:
        raise ValueError("vmap needs a batch size of at least 1 for this operation, not 0")


def move_batch_dimensions(values: Sequence[Any], in_dims: Sequence[Any], batch_size: int) -> list[Any]:
    """Return `values` with each tensor's batch dimension first. A tensor that has none is expanded."""

    def move_dimension(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    pairs = zip(values, in_dims, strict=True)
    return [move_dimension(value, dim) if isinstance(value, Tensor) else value for value, dim in pairs]


def _index_defined(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}


def _prepare_inputs(tensors: Tensors, indices: Sequence[int]) -> list[Tensor]:
    """Return `tensors`, with those at `indices` requiring a gradient. They stay in the graph of any enclosing rule."""
    is_nested = torch.is_grad_enabled()
    return [
        tensor if is_nested and tensor.requires_grad else tensor.detach().requires_grad_(index in indices)
        for index, tensor in enumerate(tensors)
    ]


def compute_input_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor], create_graph: bool
) -> Tensors:
    """Return `torch.autograd.grad`, with zeros for each of `inputs` that no output depends on."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, inputs))
    outputs, cotangents = zip(*pairs, strict=True)
    # Retaining the graph also prevents a gradient that the forward pass stored from being scaled in place.
    return torch.autograd.grad(
        outputs, inputs, cotangents, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )


def _compute_vjp(
    function: Function, input_indices: Sequence[int], output_indices: Sequence[int], *tensors: Tensor
) -> Tensors:
    """Return the gradients at `input_indices`. `tensors` are all inputs, then the cotangents at `output_indices`."""
    input_count, create_graph = len(tensors) - len(output_indices), torch.is_grad_enabled()
    inputs, cotangents = _prepare_inputs(tensors[:input_count], input_indices), tensors[input_count:]
    with torch.enable_grad():
        outputs = function(*inputs)
        selected_outputs = [outputs[index] for index in output_indices]
        selected_inputs = [inputs[index] for index in input_indices]
        return compute_input_gradients(selected_outputs, selected_inputs, cotangents, create_graph)


def _compute_jvp(function: Function, input_indices: Sequence[int], output_count: int, *tensors: Tensor) -> Tensors:
    """Return the first `output_count` tangents. `tensors` are all inputs, then the tangents at `input_indices`."""
    input_count, create_graph = len(tensors) - len(input_indices), torch.is_grad_enabled()
    inputs, tangents = _prepare_inputs(tensors[:input_count], input_indices), tensors[input_count:]
    with torch.enable_grad():
        outputs = function(*inputs)[:output_count]
        # The gradients are linear in the cotangents, so differentiating them applies the Jacobian, not its transpose.
        cotangents = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        selected_inputs = [inputs[index] for index in input_indices]
        gradients = compute_input_gradients(outputs, selected_inputs, cotangents, create_graph=True)
        return compute_input_gradients(gradients, cotangents, tangents, create_graph)

"""Gradient reversal.

The compiler must save the coefficient in the forward pass. Otherwise it recomputes the coefficient in the backward
pass, from a step counter that has been incremented in between. The operator therefore returns it as a second output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_exporting

from pdavi_fast.ops.operator import Gradients, Operator, get_direct_apply, is_traced, is_transformed


class ReverseGradientOutputs(NamedTuple):
    copy: Tensor
    factor: float | Tensor


class ReverseGradient(NamedTuple):
    input: Tensor
    coeff: float | Tensor

    def allocate_outputs(self) -> ReverseGradientOutputs:
        coeff = torch.as_tensor(self.coeff)
        return ReverseGradientOutputs(
            torch.empty_like(self.input), self.input.new_empty(coeff.shape, dtype=coeff.dtype)
        )


def reverse_gradient(input: Tensor, coeff: float | Tensor) -> Tensor:
    """Return a copy of `input` whose gradient is multiplied by -coeff."""
    if not is_traced(input):
        return (
            reverse_gradient_eagerly(input, coeff)
            if type(coeff) is float
            else _forward_operator(ReverseGradient(input, coeff)).copy
        )
    if torch.onnx.is_in_onnx_export() or not (input.is_floating_point() or input.is_complex()):
        return input.clone()  # no gradient to reverse
    if is_exporting() or torch.jit.is_tracing() or type(input).__name__ == "DTensor" or is_transformed():
        return _reverse_with_aten_operators(input, coeff)
    return _forward_operator(ReverseGradient(input, coeff)).copy


def _reverse_with_aten_operators(input: Tensor, coeff: float | Tensor) -> Tensor:
    """Reverse the gradient with operators that every runtime has. The result may be compiled too."""
    if isinstance(coeff, Tensor):
        # A cumulative sum of one element is the identity, but the partitioner never recomputes it and so saves it.
        coeff = coeff.detach().to(input.device)[None].cumsum(0)[0]
    constant = input.detach()
    return constant + ((constant - input).nan_to_num(0) * coeff).to(input.dtype)


class _EagerReversal(torch.autograd.Function):
    """The eager path for a float `coeff`. It bypasses `Operator`, whose overhead would exceed the cost of the copy."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, coeff: float) -> Tensor:
        ctx.coeff = coeff
        return input.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.neg() if ctx.coeff == 1 else grad * -ctx.coeff, None


reverse_gradient_eagerly = get_direct_apply(_EagerReversal)


def _compute_outputs(call: ReverseGradient) -> ReverseGradientOutputs:
    input, coeff = call
    if isinstance(coeff, Tensor):
        coeff = coeff.detach().to(input.device, non_blocking=not input.is_cpu)
    return ReverseGradientOutputs(input.data.clone(), -coeff)  # not a view, since an in-place layer may follow


def _save_context(ctx: Any, call: ReverseGradient, outputs: ReverseGradientOutputs) -> None:
    ctx.factor = outputs.factor


def _compute_backward(ctx: Any, grad: Tensor) -> Gradients:
    return {"input": grad * ctx.factor}


_forward_operator = Operator(ReverseGradient, save=_save_context, backward=_compute_backward, compute=_compute_outputs)

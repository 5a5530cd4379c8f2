"""Gradients that can be differentiated again, to any order, in bounded memory.

The fused backward kernels are opaque to autograd, so `create_graph=True` uses this module instead. An operation
expresses ⟨upstream gradient, output⟩ as a sum of terms, one for each block of rows, written with `reference`. The dot
product of such a sum's gradient with a cotangent is again such a sum, so only one block's graph exists at a time.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from pdavi_fast.backends.blocks import split_row_blocks
from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.ops.transforms import compute_input_gradients

Term = Callable[..., Tensor]


def split_pair_blocks(x: Tensor, y: Tensor, kinds: Sequence[str]) -> list[slice]:
    """Return blocks of x's rows for a term that evaluates `kinds` between them and all of y's rows."""
    return split_row_blocks(x, y.shape[:-1].numel() * (y.shape[-1] + len(kinds)), dim=-2)


def compute_differentiable_gradients(
    term: Term, grad: Tensor, inputs: Mapping[str, Any], blocks: Sequence[slice] | None = None
) -> dict[str, Tensor]:
    """Return the gradients of `term(grad=grad, **inputs)` for those of `inputs` that require one.

    `term` is linear in `grad`. If its temporaries are larger than its inputs, it is summed over `blocks`, each of
    which it receives as `rows`.
    """
    dtype = get_accumulator_dtype(next(iter(inputs.values())))
    # A gradient under `jacobian(vectorize=True)` cannot be detached, so a placeholder takes its position.
    is_vectorized = is_legacy_batchedtensor(grad)
    upstream = torch.zeros(grad.shape, dtype=dtype, device=grad.device, requires_grad=True) if is_vectorized else grad
    values = {
        name: value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in {"grad": upstream, **inputs}.items()
    }
    names = [name for name, value in values.items() if isinstance(value, Tensor) and value.requires_grad]
    variables = [values[name] for name in names]

    def evaluate_part(part: Term, *tensors: Tensor) -> Tensor:
        return part(**values | dict(zip(names, tensors, strict=True)))

    parts = [term] if blocks is None else [functools.partial(term, rows=block) for block in blocks]
    terms = [functools.partial(evaluate_part, part) for part in parts]
    if is_vectorized:  # the gradient by the placeholder is the operation's output
        gradients = _apply_hessian(terms, variables, [grad.to(dtype)])
    else:
        gradients = _GradientOfSum.apply(terms, *variables)
    return dict(zip(names, gradients, strict=True))


def _differentiate_term(term: Term, tensors: Sequence[Tensor], create_graph: bool) -> Sequence[Tensor]:
    value = term(*tensors)
    if not value.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(value, tensors, create_graph=create_graph, materialize_grads=True)


def _dot_gradient_with_cotangents(term: Term, *arguments: Tensor) -> Tensor:
    tensors, cotangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    pairs = zip(_differentiate_term(term, tensors, create_graph=True), cotangents, strict=True)
    return torch.stack([(gradient * cotangent).sum() for gradient, cotangent in pairs]).sum()


def _apply_hessian(terms: Sequence[Term], tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
    """Return the product of the Hessian of the sum of `terms` with `cotangents`, which belong to the first `tensors`.

    It accepts the batched cotangents of `vectorize=True`. With grad mode enabled, it keeps every term's graph.
    """
    create_graph = torch.is_grad_enabled()
    totals = [torch.zeros_like(tensor) for tensor in tensors]
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Views make these partial derivatives, even if one tensor was computed from another.
        inputs = [tensor.view_as(tensor) if tensor.requires_grad else tensor.detach() for tensor in tensors]
        inputs = [tensor if tensor.requires_grad else tensor.requires_grad_() for tensor in inputs]
        for term in terms:
            gradients = _differentiate_term(term, inputs, create_graph=True)[: len(cotangents)]
            products = compute_input_gradients(gradients, inputs, cotangents, create_graph)
            with torch.set_grad_enabled(create_graph):
                totals = [total + product for total, product in zip(totals, products, strict=True)]
    return totals


class _GradientOfSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: list[Term], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.terms = terms
        ctx.save_for_backward(*tensors)
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        totals = tuple(torch.zeros_like(tensor) for tensor in tensors)
        with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            for term in terms:
                for total, gradient in zip(totals, _differentiate_term(term, leaves, create_graph=False), strict=True):
                    total += gradient.detach()
        return totals

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if any(map(is_legacy_batchedtensor, cotangents)):
            return None, *_apply_hessian(ctx.terms, ctx.saved_tensors, cotangents)
        terms = [functools.partial(_dot_gradient_with_cotangents, term) for term in ctx.terms]
        return None, *_GradientOfSum.apply(terms, *ctx.saved_tensors, *cotangents)[: len(cotangents)]

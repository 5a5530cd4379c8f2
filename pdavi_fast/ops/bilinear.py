"""A linear layer on each row's outer product of class probabilities and features.

The weight (outputs, classes · d) is read as (outputs · classes, d): each class has a slice that maps the features to
scores, and the output is the probability-weighted sum of those scores. Outputs are processed in blocks to bound memory.
The outer product is materialised only if d is below the number of outputs, where it is smaller than the scores.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.ops.higher_order import compute_differentiable_gradients
from pdavi_fast.ops.operator import Gradients, Operator
from pdavi_fast.ops.products import allocate_on_huge_pages, compute_row_products

# The size of a block's temporaries: small enough for a CPU's last-level cache, and large enough to saturate a GPU.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**21, 2**26


class Bilinear(NamedTuple):
    features: Tensor  # (n, d)
    probabilities: Tensor  # (n, classes)
    weight: Tensor  # (outputs, classes · d)

    def allocate_outputs(self) -> Tensor:
        return self.features.new_empty(self.features.shape[0], self.weight.shape[0])


class BilinearGradients(NamedTuple):
    features: Tensor
    weight: Tensor


class BilinearBackward(NamedTuple):
    grad: Tensor  # (n, outputs)
    features: Tensor
    probabilities: Tensor
    weight: Tensor

    def allocate_outputs(self) -> BilinearGradients:
        return BilinearGradients(self.features.new_empty(self.features.shape), self.weight.new_empty(self.weight.shape))


def compute_outer_product(features: Tensor, probabilities: Tensor) -> Tensor:
    """Return each row's outer product, flattened in class-major order to (n, classes · d)."""
    return (probabilities[:, :, None] * features[:, None, :]).flatten(1)


def bilinear(features: Tensor, probabilities: Tensor, weight: Tensor) -> Tensor:
    """Return `F.linear(compute_outer_product(features, probabilities), weight)`. `probabilities` gets no gradient."""
    device_type = features.device.type
    if (
        torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
        and weight.dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(device_type)
        features, weight = features.to(dtype), weight.to(dtype)
    if features.dtype != weight.dtype:
        raise TypeError(f"the features have dtype {features.dtype}, but the discriminator's weight has {weight.dtype}")
    return _forward_operator(Bilinear(features, probabilities.detach().to(features.dtype), weight))


def _split_output_blocks(features: Tensor, probabilities: Tensor, weight: Tensor) -> Iterator[slice]:
    element_count = _CPU_BLOCK_ELEMENTS if features.is_cpu else _GPU_BLOCK_ELEMENTS
    block_size = max(element_count // (probabilities.shape[1] * max(features.shape)), 1)
    return (slice(start, start + block_size) for start in range(0, len(weight), block_size))


@torch.no_grad()
def _compute_output(call: Bilinear) -> Tensor:
    features, probabilities, weight = call
    (row_count, width), result = features.shape, call.allocate_outputs()
    if width < len(weight):
        return compute_row_products(compute_outer_product(features, probabilities), weight, out=result)
    for block in _split_output_blocks(features, probabilities, weight):
        scores = compute_row_products(features, weight[block].reshape(-1, width)).view(
            row_count, -1, probabilities.shape[1]
        )
        result[:, block] = scores.mul_(probabilities[:, None]).sum(2)
    return result


@torch.no_grad()
def _compute_gradients(call: BilinearBackward) -> BilinearGradients:
    grad, features, probabilities, weight = call
    (row_count, width), grad_weight = features.shape, allocate_on_huge_pages(weight)
    if width < len(weight):
        compute_row_products(grad.T, compute_outer_product(features, probabilities).T, out=grad_weight)
        grad_by_class = compute_row_products(grad, weight.T).view(row_count, -1, width).mul_(probabilities[:, :, None])
        return BilinearGradients(grad_by_class.sum(1, dtype=features.dtype), grad_weight)
    grad_features = features.new_zeros(features.shape, dtype=get_accumulator_dtype(features))
    for block in _split_output_blocks(features, probabilities, weight):
        grad_scores = compute_outer_product(probabilities, grad[:, block])
        grad_features += compute_row_products(grad_scores, weight[block].reshape(-1, width).T)
        compute_row_products(grad_scores.T, features.T, out=grad_weight[block].view(-1, width))
    return BilinearGradients(grad_features.to(features.dtype), grad_weight)


def _save_context(ctx: Any, call: Bilinear, output: Tensor) -> None:
    ctx.save_for_backward(*call)


def _compute_backward(ctx: Any, grad: Tensor) -> Gradients:
    features, probabilities, weight = ctx.saved_tensors
    if torch.is_grad_enabled():
        return compute_differentiable_gradients(
            _compute_reference_term, grad, Bilinear(features, probabilities, weight)._asdict()
        )
    return _backward_operator(BilinearBackward(grad, features, probabilities, weight))._asdict()


def _compute_reference_term(grad: Tensor, features: Tensor, probabilities: Tensor, weight: Tensor) -> Tensor:
    return (grad * (compute_outer_product(features, probabilities) @ weight.T)).sum()


_forward_operator = Operator(Bilinear, save=_save_context, backward=_compute_backward, compute=_compute_output)
_backward_operator = Operator(BilinearBackward, compute=_compute_gradients)

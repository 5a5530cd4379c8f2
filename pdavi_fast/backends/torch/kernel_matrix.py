"""Kernel matrices and their gradients."""

from torch import Tensor

from pdavi_fast.backends.blocks import disable_autograd
from pdavi_fast.backends.protocol import (
    KernelMatrix,
    KernelMatrixBackward,
    KernelMatrixOutputs,
    PairGradients,
    get_accumulator_dtype,
)
from pdavi_fast.backends.torch.traversal import KernelTraversal


class KernelMatrixSigmaGradients(KernelMatrixBackward):
    """The gradients of the σs, from the arguments of `KernelMatrixBackward`."""

    def allocate_outputs(self) -> Tensor:  # type: ignore[override]
        return self.x.new_empty(self.sigmas.shape, dtype=get_accumulator_dtype(self.x))


@disable_autograd
def compute_kernel_matrix(call: KernelMatrix) -> KernelMatrixOutputs:
    traversal = KernelTraversal(call.x, call.y, call.kinds, call.scales, call.relative)
    outputs = call.allocate_outputs()
    outputs.sigmas.copy_(traversal.sigmas)
    for block in traversal.iterate_blocks():
        outputs.kernel[..., block.rows, :] = block.kernel
    return outputs


@disable_autograd
def compute_kernel_matrix_backward(call: KernelMatrixBackward) -> PairGradients:
    traversal = KernelTraversal(call.x, call.y, call.kinds, call.sigmas)
    grad_x = traversal.allocate_gradient(call.x)
    grad_y = grad_x if call.y is None else traversal.allocate_gradient(call.y)
    for block in traversal.iterate_blocks():
        traversal.accumulate_gradients(block, call.grad[..., block.rows, :].to(traversal.dtype), grad_x, grad_y)
    outputs = call.allocate_outputs()
    outputs.grad_x.copy_(grad_x)
    if call.y is not None:
        outputs.grad_y.copy_(grad_y)
    return outputs


@disable_autograd
def compute_kernel_matrix_sigma_gradients(call: KernelMatrixSigmaGradients) -> Tensor:
    traversal = KernelTraversal(call.x, call.y, call.kinds, call.sigmas)
    blocks = traversal.iterate_blocks()
    total = sum(traversal.compute_sigma_gradients(block, call.grad[..., block.rows, :]) for block in blocks)
    return call.allocate_outputs().copy_(total)  # type: ignore[arg-type]

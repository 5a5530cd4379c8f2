"""Inputs for timing each operation, and the ways to call it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pdavi_fast import adaptation, modules, ops
from pdavi_fast.timing import peers

Operation = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    title: str
    dimensions: str  # what the numbers of a shape are
    shapes: dict[str, tuple[int, ...]]
    matrices: Callable[..., list[tuple[int, int]]]  # the inputs' shapes
    function: Operation
    module: Callable[..., Operation]  # from the inputs
    peer: Operation
    takes_labels: bool = False

    def inputs(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        requires_grad: bool = True,
        spread: float = 1.0,
    ) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        rows = [spread * torch.randn(size, generator=generator, device=device) for size in self.matrices(*shape)]
        inputs: list[Tensor] = [nn.Parameter(matrix.to(dtype), requires_grad) for matrix in rows]
        if self.takes_labels:
            inputs.append(torch.randint(shape[1], shape[:1], generator=generator, device=device))
        return inputs


def training_step(operation: Operation, inputs: list[Tensor]) -> Callable[[], object]:
    """A call that runs `operation` forward and, if an input wants a gradient, backward from a random one.

    It has been run once, and on a GPU it waits for the result.
    """
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    upstream = torch.randn_like(operation(*inputs))

    on_gpu = upstream.is_cuda

    def step() -> object:
        output = operation(*inputs)
        result = torch.autograd.grad(output, leaves, upstream) if leaves else output
        if on_gpu:
            torch.cuda.synchronize()
        return result

    step()
    return step


def _similarity_module(x: Tensor, centers: Tensor) -> Operation:
    module = modules.CenterSimilarity(centers)
    return lambda x, _: module(x)


WORKLOADS = {
    "gaussian_kernel": Workload(
        "Gaussian kernel",
        "rows × width",
        {"small": (72, 256), "middle": (1024, 256), "large": (4096, 256)},
        lambda rows, width: [(rows, width)],
        ops.gaussian_kernel,
        lambda *_: modules.GaussianKernel(),
        peers.gaussian_kernel,
    ),
    "mmd": Workload(
        "MMD, five kernels",
        "rows a side × width",
        {"small": (36, 256), "middle": (512, 256), "large": (2048, 256)},
        lambda rows, width: [(rows, width)] * 2,
        functools.partial(ops.mmd, alphas=peers.ALPHAS),
        lambda *_: adaptation.MultipleKernelMaximumMeanDiscrepancy(
            [modules.GaussianKernel(alpha=alpha) for alpha in peers.ALPHAS]
        ),
        peers.mmd,
    ),
    "js_divergence": Workload(
        "JS divergence",
        "rows × classes × width",
        {"small": (72, 31, 256), "middle": (4096, 65, 256), "large": (4096, 345, 256)},
        lambda rows, classes, width: [(rows, width), (classes, width)],
        ops.js_divergence,
        _similarity_module,
        peers.js_divergence,
    ),
    "cross_entropy_entropy": Workload(
        "Cross-entropy + entropy",
        "rows × classes",
        {"small": (72, 31), "middle": (8192, 345), "large": (2048, 21841)},
        lambda rows, classes: [(rows, classes)],
        functools.partial(ops.cross_entropy_entropy, entropy_weight=peers.ENTROPY_WEIGHT),
        lambda *_: modules.CrossEntropyEntropyLoss(entropy_weight=peers.ENTROPY_WEIGHT),
        peers.cross_entropy_entropy,
        takes_labels=True,
    ),
}

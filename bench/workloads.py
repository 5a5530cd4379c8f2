"""Every call that is benchmarked: the package's four headline workloads, the other interfaces, and other libraries."""

import dataclasses
import functools
import importlib.util

import torch
from torch import Tensor

import pdavi_fast
from bench.family_workloads import FAMILY_WORKLOADS
from bench.sum_workloads import SUM_WORKLOADS
from pdavi_fast.adaptation import JointMultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.timing import peers
from pdavi_fast.timing.workloads import WORKLOADS, Operation, Workload


def _cross_kernel(x: Tensor, y: Tensor) -> Tensor:
    distances = torch.addmm(x.square().sum(1, keepdim=True) + y.square().sum(1), x, y.T, alpha=-2).clamp_min(0)
    return (distances * (-0.5 / distances.detach().mean())).exp()


@torch.no_grad()
def _class_mass(x: Tensor, centers: Tensor) -> Tensor:
    probabilities = (peers.js_divergence(x, centers) * -1.4427).softmax(1)
    return (probabilities.max(1).values >= 0).to(x.dtype) @ probabilities


def _entropy(p: Tensor) -> Tensor:
    return -(p * (p + 1e-5).log()).sum(1)


def _plain(title: str, like: str, function: Operation, peer: Operation, **changes: object) -> Workload:
    fields = {**vars(WORKLOADS[like]), "title": title, "function": function, "module": lambda *_: function}
    return Workload(**{**fields, "peer": peer, **changes})


SWEPT = {
    **WORKLOADS,
    "cross_kernel": _plain("Gaussian kernel of x and y", "mmd", pdavi_fast.gaussian_kernel, _cross_kernel),
    "pseudo_label": _plain("Pseudo-labels", "js_divergence", lambda *a: pdavi_fast.pseudo_label(*a)[2], _class_mass),
    "cross_entropy": _plain(
        "CrossEntropyLoss", "cross_entropy_entropy", pdavi_fast.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()
    ),
    "entropy": _plain("Entropy", "cross_entropy_entropy", pdavi_fast.entropy, _entropy, takes_labels=False),
}


def _joint_mmd(*sides: Tensor) -> Tensor:
    """From each layer's source rows and then its target rows. With one layer it is MK-MMD."""
    rows, layers = len(sides[0]), [torch.cat(sides[first : first + 2]) for first in range(0, len(sides), 2)]
    kernel = peers.kernel_sum(layers[0])
    for layer in layers[1:]:
        kernel = kernel * peers.kernel_sum(layer)
    sums = kernel.view(2, rows, 2, rows).sum((1, 3))
    within, across = sums.trace() - kernel.trace(), 2 * sums[0, 1]
    return within / (rows * (rows - 1)) - across / rows**2 + 2 / (rows - 1)


def _joint_mmd_module() -> Operation:
    kernels = [[pdavi_fast.GaussianKernel(alpha=alpha) for alpha in peers.ALPHAS] for _ in range(2)]
    module = JointMultipleKernelMaximumMeanDiscrepancy(kernels, linear=False)
    return lambda *sides: module(sides[::2], sides[1::2])


FIXED_SIGMA = 16.0  # suits unit noise at width 256
EVERY_WORKLOAD = {
    **SWEPT,
    **SUM_WORKLOADS,
    **FAMILY_WORKLOADS,
    "unequal_kernel": dataclasses.replace(
        SWEPT["cross_kernel"], matrices=lambda x_rows, y_rows, width: [(x_rows, width), (y_rows, width)]
    ),
    "fixed_kernel": _plain(
        "Gaussian kernel, fixed σ",
        "gaussian_kernel",
        functools.partial(pdavi_fast.gaussian_kernel, sigma=FIXED_SIGMA),
        functools.partial(peers.gaussian_kernel, sigma=FIXED_SIGMA),
    ),
    "fixed_mmd": _plain(
        "MMD, five fixed σ",
        "mmd",
        functools.partial(pdavi_fast.mmd, sigmas=[FIXED_SIGMA * alpha**0.5 for alpha in peers.ALPHAS]),
        functools.partial(peers.mmd, sigma=FIXED_SIGMA),
    ),
    "mk_mmd": _plain("MK-MMD module", "mmd", WORKLOADS["mmd"].module(), _joint_mmd),
    "jmmd": _plain(
        "JMMD module, two layers",
        "mmd",
        _joint_mmd_module(),
        _joint_mmd,
        matrices=lambda rows, *widths: [(rows, width) for width in widths for _ in range(2)],
    ),
}


def _variances(x: Tensor, y: Tensor) -> Tensor:
    return 2 * torch.cat([x, y]).detach().var(0, correction=0).sum() * x.new_tensor(peers.ALPHAS)


def _dalib() -> Operation:
    from dalib.adaptation.dan import MultipleKernelMaximumMeanDiscrepancy
    from dalib.modules.kernels import GaussianKernel

    return MultipleKernelMaximumMeanDiscrepancy([GaussianKernel(alpha=alpha) for alpha in peers.ALPHAS])


def _geomloss() -> Operation:
    from geomloss import SamplesLoss

    def mmd(x: Tensor, y: Tensor) -> Tensor:
        blurs = _variances(x, y).sqrt().tolist()
        return 2 * torch.stack([SamplesLoss("gaussian", blur=blur, backend="tensorized")(x, y) for blur in blurs]).sum()

    return mmd


def pykeops() -> Operation:
    from pykeops.torch import LazyTensor

    def mmd(x: Tensor, y: Tensor) -> Tensor:
        pooled = torch.cat([x, y])
        weights = torch.cat([x.new_full((len(x), 1), 1 / len(x)), y.new_full((len(y), 1), -1 / len(y))])
        distances = LazyTensor(pooled[:, None]).sqdist(LazyTensor(pooled[None]))
        kernel = (distances * LazyTensor(-0.5 / _variances(x, y))).exp().sum(-1)
        return (weights * (kernel @ weights)).sum()

    return mmd


def liger() -> Operation:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()  # cross-entropy alone


_LIBRARIES = {
    "mmd": {"dalib": _dalib, "geomloss": _geomloss, "pykeops": pykeops},
    "cross_entropy_entropy": {"liger_kernel": liger},
}


def contenders(operation: str) -> list[str]:
    libraries = [name for name in _LIBRARIES.get(operation, ()) if importlib.util.find_spec(name)]
    return ["function", "module", "eager", "compiled", *libraries]


def contender(operation: str, name: str, inputs: list[Tensor]) -> Operation:
    workload = EVERY_WORKLOAD[operation]
    torch.compiler.reset()
    builders = {
        "function": lambda: workload.function,
        "module": functools.partial(workload.module, *inputs),
        "eager": lambda: workload.peer,
        "compiled": functools.partial(torch.compile, workload.peer, dynamic=False, fullgraph=True),
        **_LIBRARIES.get(operation, {}),
    }
    return builders[name]()

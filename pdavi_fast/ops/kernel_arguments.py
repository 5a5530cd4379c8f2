"""Validation of the `kernel`, `sigmas` and `alphas` arguments, and their conversion to a `KernelSpec`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from pdavi_fast.ops import checks
from pdavi_fast.ops.operator import convert_to_tensor, is_traced


def build_kernel_spec(kernel: Any, sigmas: Any, alphas: Any, main: Tensor, sigmas_name: str = "sigmas") -> KernelSpec:
    """Return the sum of one `kernel` for each of `sigmas`, or of `alphas` if `sigmas` is None.

    A kernel with no bandwidth ignores `alphas`. A tensor of `sigmas` is moved to the device of `main`.
    """
    if sigmas is None and type(alphas) is tuple and not is_compiling():
        try:
            return _build_relative_spec(kernel, alphas)
        except TypeError:  # an unhashable argument, which the checks below name
            pass
    return _build_spec(kernel, sigmas, alphas, main, sigmas_name)


@functools.lru_cache(maxsize=64)
def _build_relative_spec(kernel: Any, alphas: tuple[float, ...]) -> KernelSpec:
    """Return the spec of estimated bandwidths. It is cached, because validation is a tenth of a small call's time."""
    return _build_spec(kernel, sigmas=None, alphas=alphas, main=None, sigmas_name="sigmas")


def _build_spec(kernel: Any, sigmas: Any, alphas: Any, main: Any, sigmas_name: str) -> KernelSpec:
    formula = KERNEL_FORMULAS.get(kernel) if isinstance(kernel, str) else None
    if formula is None:
        raise ValueError(f"kernel must be one of {', '.join(map(repr, KERNEL_FORMULAS))}, not {kernel!r}")
    if not formula.has_bandwidth:
        if sigmas is not None:
            raise ValueError(f"{sigmas_name} must be None with kernel={kernel!r}, which has no bandwidth")
        return KernelSpec([kernel], [1.0], [False])
    name = "alphas" if sigmas is None else sigmas_name
    scales: Sequence[float] | Tensor
    if isinstance(sigmas, Tensor):
        scales = check_sigma_tensor(name, sigmas.reshape(-1).to(main.device), kernel)
    else:
        scales = _check_scales(name, alphas if sigmas is None else sigmas)
    count = len(scales)
    if count == 0:
        raise ValueError(f"{name} must not be empty")
    return KernelSpec([kernel] * count, scales, [sigmas is None] * count)


def _check_scales(name: str, scales: Any) -> list[float]:
    """Return `scales` as a list of positive floats. One number is a list of one."""
    if type(scales) in (tuple, list) or (hasattr(scales, "__iter__") and getattr(scales, "ndim", 1) > 0):
        return [
            scale if type(scale) is float and 0 < scale < math.inf else checks.check_positive(name, scale)
            for scale in scales
        ]
    return [checks.check_positive(name, scales)]


def check_sigma_tensor(name: str, sigmas: Tensor, kind: str) -> Tensor:
    """Return the vector `sigmas` as a back end accepts it for `kind`. The sign of a σ has no effect.

    A back end reads σ = 0 as "all rows are equal", which holds only for an estimate. So a 0 raises ValueError if it
    can be read without a host synchronisation, and otherwise becomes NaN.
    """
    checks.check_floating(name, sigmas)
    if sigmas.is_cpu and not is_traced(sigmas):
        if 0 in sigmas.tolist():
            raise ValueError(f"{name} must not be 0, but is {sigmas.tolist()}")
    else:
        constants = sigmas.detach()
        sigmas = sigmas.addcdiv(constants, constants, value=0)  # adds 0 · σ / σ: one launch, none in the backward pass
    return sigmas.abs() if KERNEL_FORMULAS[kind].statistic == "distance" else sigmas


def concatenate_kernel_specs(first: KernelSpec, second: KernelSpec, main: Tensor) -> KernelSpec:
    """Return the kernels of `first` and then of `second`. If either has a tensor of scales, so does the result."""
    scales: Sequence[float] | Tensor
    if isinstance(first.scales, Tensor) or isinstance(second.scales, Tensor):
        scales = torch.cat([convert_to_tensor(first.scales, main), convert_to_tensor(second.scales, main)])
    else:
        scales = [*first.scales, *second.scales]
    return KernelSpec([*first.kinds, *second.kinds], scales, [*first.relative, *second.relative])


def select_saved_sigmas(scales: Sequence[float] | Tensor, sigmas: Tensor) -> Tensor:
    """Return the σs for a backward pass: the call's `scales` if they are learned, and otherwise its output `sigmas`."""
    return scales if isinstance(scales, Tensor) and scales.requires_grad else sigmas

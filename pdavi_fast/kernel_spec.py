"""The kernel families in plain torch, and the description of a sum of kernels that operations pass to back ends.

A kernel is f(t), where t is a rate times one statistic of a pair of rows. A new family is one entry in
`KERNEL_FORMULAS`, one in `csrc/formulas/kernels.h` and one in `backends/triton/pairwise/formulas.py`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

PairStatistic = Literal["squared_distance", "distance", "dot_product"]


class KernelFormula(NamedTuple):
    """f and its argument t.

    Attributes:
        statistic: t is ‖a - b‖² / σ², ‖a - b‖ / σ or a · b / d. With "distance" the derivative by a row is undefined
            at a = b, and is defined as 0.
        compute_value_and_derivative: returns f(t) and f′(t).
        value_at_zero: f(0).
        has_bandwidth: if False, σ is 1.
    """

    statistic: PairStatistic
    compute_value_and_derivative: Callable[[Tensor], tuple[Tensor, Tensor]]
    value_at_zero: float = 1.0
    has_bandwidth: bool = True


def _compute_gaussian(t: Tensor) -> tuple[Tensor, Tensor]:
    value = (-0.5 * t).exp()
    return value, -0.5 * value


def _compute_laplace(t: Tensor) -> tuple[Tensor, Tensor]:
    value = (-t).exp()
    return value, -value


def _compute_inverse_multiquadric(t: Tensor) -> tuple[Tensor, Tensor]:
    value = (1 + t).rsqrt()
    return value, -0.5 * value**3


def _compute_cauchy(t: Tensor) -> tuple[Tensor, Tensor]:
    value = (1 + t).reciprocal()
    return value, -value.square()


def _compute_energy(t: Tensor) -> tuple[Tensor, Tensor]:
    return -t, torch.full_like(t, -1)


def _compute_polynomial(t: Tensor) -> tuple[Tensor, Tensor]:
    base = 1 + t
    return base**3, 3 * base.square()


KERNEL_FORMULAS = {
    "gaussian": KernelFormula("squared_distance", _compute_gaussian),
    "laplace": KernelFormula("distance", _compute_laplace),
    "imq": KernelFormula("squared_distance", _compute_inverse_multiquadric),
    "cauchy": KernelFormula("squared_distance", _compute_cauchy),
    "energy": KernelFormula("distance", _compute_energy, value_at_zero=0.0, has_bandwidth=False),
    "polynomial": KernelFormula("dot_product", _compute_polynomial, has_bandwidth=False),
}


class KernelSpec(NamedTuple):
    """A sum of kernels, with one entry for each in every field. Calls hold these three fields in this order.

    Attributes:
        kinds: keys of `KERNEL_FORMULAS`. Kinds that have a bandwidth may be mixed. One that has none is the only
            kernel of its sum, with the scale 1.0 and `relative` False.
        scales: σ, or with `relative` the ratio of σ² to the mean squared distance. A tensor is (*batch, kernels).
        relative: whether each σ is estimated. An estimate of 0 means that all rows are equal, and any σ then gives
            the same result.
    """

    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]


def is_radial(kinds: Sequence[str]) -> bool:
    """Return whether the sum of `kinds` is a function of the distance, as opposed to the dot product."""
    return KERNEL_FORMULAS[kinds[0]].statistic != "dot_product"


def has_distance_statistic(kinds: Sequence[str]) -> bool:
    """Return whether any of `kinds` takes the distance itself, whose derivative by its square is unbounded at 0."""
    return any(KERNEL_FORMULAS[kind].statistic == "distance" for kind in kinds)


def is_single_gaussian(kinds: Sequence[str]) -> bool:
    """Return whether `kinds` is one Gaussian kernel, whose derivative is a multiple of its value."""
    return len(kinds) == 1 and kinds[0] == "gaussian"


def split_kinds(kinds: Sequence[str], counts: Sequence[int]) -> list[Sequence[str]]:
    """Return each layer's kinds, where layer l has the next `counts[l]` kernels."""
    return [kinds[sum(counts[:index]) : sum(counts[: index + 1])] for index in range(len(counts))]

"""A sum of kernels, evaluated on a tile of squared distances or dot products.

Its gradient coefficient c is defined by ∂k(a, b)/∂a = c (b - a), or c b for a kernel of dot products. Tiles hold c
divided by the mixture's coefficient scale, so that its square neither overflows nor underflows.

The kernels are grouped into chains. Each kernel of a chain after the first is the square of the one before it.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import INFINITY, LN2, clamp_min, get_max_value
from pdavi_fast.backends.triton.pairwise.formulas import EXPONENT_FACTORS, compute_value_and_derivative
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec

MAX_CHAIN_LENGTH = 5  # each squaring doubles a kernel's relative error
# Indices into `KernelMixture.parameters`, which go on with each chain's rate and relative coefficient scale.
SHIFT = tl.constexpr(0)  # the sum at the mean statistic
COEFFICIENT_SCALE = tl.constexpr(1)
SMOOTHNESS = tl.constexpr(2)  # the squared distance over which the narrowest kernel changes; 0 if one is singular
FIRST_CHAIN = tl.constexpr(3)


@dataclass(frozen=True)
class Chains:
    """An entry for each chain. Triton 3.6 cannot hold these tuples directly in a named tuple."""

    kinds: tuple[str, ...]
    statistics: tuple[str, ...]
    exponent_factors: tuple[float, ...]  # 0 for a kind that is not exponential
    lengths: tuple[int, ...]
    first_kernels: tuple[int, ...]  # indices into the `KernelSpec`


class KernelMixture(NamedTuple):
    parameters: Tensor  # (batch size, FIRST_CHAIN + 2 CHAIN_COUNT)
    CHAIN_COUNT: tl.constexpr
    CHAINS: tl.constexpr
    IS_RADIAL: tl.constexpr
    IS_SINGULAR: tl.constexpr  # some kernel's derivative by the squared distance is unbounded at 0
    VANISHES: tl.constexpr  # every kernel is exactly 0 at `cancellation.MASKED_DISTANCE`
    DIAGONAL_VALUE: tl.constexpr  # k(z, z) if IS_RADIAL, else 0: what the tiles leave out on the diagonal


def _group_into_chains(kinds: Sequence[str], scales: Sequence[float], relative: Sequence[bool]) -> list[list[int]]:
    variances = [scale if is_relative else scale * scale for scale, is_relative in zip(scales, relative, strict=True)]

    def is_square_of(index: int, previous: int) -> bool:
        ratio = 4 if KERNEL_FORMULAS[kinds[index]].statistic == "distance" else 2
        return (
            kinds[index] in EXPONENT_FACTORS
            and (kinds[index], relative[index]) == (kinds[previous], relative[previous])
            and math.isclose(ratio * variances[index], variances[previous], rel_tol=1e-15)
        )

    chains: list[list[int]] = []
    for index in sorted(range(len(kinds)), key=variances.__getitem__, reverse=True):
        extensible = (chain for chain in chains if len(chain) < MAX_CHAIN_LENGTH and is_square_of(index, chain[-1]))
        if chain := next(extensible, None):
            chain.append(index)
        else:
            chains.append([index])
    return sorted(chains)


@functools.lru_cache(maxsize=256)
def _describe_chains(
    kinds: tuple[str, ...], scales: tuple[float, ...] | None, relative: tuple[bool, ...]
) -> tuple[tl.constexpr, ...]:
    """Return the constant fields of a `KernelMixture`. `scales` is None where they are a tensor."""
    chains = [[index] for index in range(len(kinds))] if scales is None else _group_into_chains(kinds, scales, relative)
    chain_kinds = tuple(kinds[chain[0]] for chain in chains)
    statistics = tuple(KERNEL_FORMULAS[kind].statistic for kind in chain_kinds)
    factors = tuple(EXPONENT_FACTORS.get(kind, 0.0) for kind in chain_kinds)
    is_radial = "dot_product" not in statistics
    constants = (
        len(chains),
        Chains(chain_kinds, statistics, factors, tuple(map(len, chains)), tuple(chain[0] for chain in chains)),
        is_radial,
        "distance" in statistics,
        all(factors) and set(statistics) == {"squared_distance"},
        is_radial * compute_joint_value_at_zero(kinds, [len(kinds)]),
    )
    return tuple(map(tl.constexpr, constants))


def compute_joint_value_at_zero(kinds: Sequence[str], counts: Sequence[int]) -> float:
    """Return the product over layers, of `counts` kernels each, of Σ f(0)."""
    values = (KERNEL_FORMULAS[kind].value_at_zero for kind in kinds)
    return math.prod(sum(itertools.islice(values, count)) for count in counts)


def allocate_mixture(inputs: ConcatenatedInputs, spec: KernelSpec) -> KernelMixture:
    """Return the mixture of `spec`, whose parameters `store_parameters` has yet to write."""
    scales = None if isinstance(spec.scales, Tensor) else tuple(spec.scales)
    constants = _describe_chains(tuple(spec.kinds), scales, tuple(spec.relative))
    return KernelMixture(inputs.allocate(FIRST_CHAIN.value + 2 * constants[0].value), *constants)


@triton.jit
def _get_parameters(mixture):
    return mixture.parameters + get_batch_index() * (FIRST_CHAIN + 2 * mixture.CHAIN_COUNT)


@triton.jit
def load_parameter(mixture, INDEX: tl.constexpr):
    return tl.load(_get_parameters(mixture) + INDEX)


@triton.jit
def _evaluate_chain(arguments, mixture, CHAIN: tl.constexpr):
    """Return the chain's sum, and its derivative in units of the coefficient scale."""
    KIND: tl.constexpr = mixture.CHAINS.value.kinds[CHAIN]
    LENGTH: tl.constexpr = mixture.CHAINS.value.lengths[CHAIN]
    rate = load_parameter(mixture, FIRST_CHAIN + 2 * CHAIN)
    if mixture.CHAINS.value.exponent_factors[CHAIN] == 0:
        value, derivative = compute_value_and_derivative(arguments * rate, KIND)
        derivative = -derivative if mixture.IS_RADIAL else derivative
    else:
        term = tl.exp2(arguments * -rate)
        value, derivative = term, term
        for index in tl.static_range(1, LENGTH):
            term *= term
            value += term
            derivative += term * 2**index
    if mixture.CHAIN_COUNT > 1:
        derivative *= load_parameter(mixture, FIRST_CHAIN + 2 * CHAIN + 1)
    return value, derivative


@triton.jit
def evaluate_mixture(statistics, mixture):
    """Return the sum of the kernels and its scaled gradient coefficient, from squared distances or dot products."""
    if mixture.IS_SINGULAR:
        is_zero = statistics < 4 / get_max_value(statistics.dtype)  # subnormal numbers too, which `rsqrt` flushes
        inverse_distances = tl.where(is_zero, 0.0, tl.rsqrt(statistics))
        distances = statistics * inverse_distances
    for chain in tl.static_range(mixture.CHAIN_COUNT):
        if mixture.CHAINS.value.statistics[chain] == "distance":
            value, coefficient = _evaluate_chain(distances, mixture, chain)
            coefficient *= inverse_distances
        else:
            value, coefficient = _evaluate_chain(statistics, mixture, chain)
        if chain == 0:
            values, coefficients = value, coefficient
        else:
            values, coefficients = values + value, coefficients + coefficient
    return values, coefficients


@triton.jit
def _compute_rate(sigma, width, mixture, CHAIN: tl.constexpr):
    """Return the chain's rate and coefficient scale in float64. σ is 0 only if all rows are equal: any rate serves."""
    if mixture.CHAINS.value.statistics[CHAIN] == "dot_product":
        rate = 1 / tl.maximum(tl.cast(width, tl.float64), 1.0)
    else:
        rate = 1 / tl.where(
            sigma == 0, 1.0, tl.abs(sigma) if mixture.CHAINS.value.statistics[CHAIN] == "distance" else sigma * sigma
        )
    if mixture.CHAINS.value.exponent_factors[CHAIN] != 0:
        rate *= tl.full((), mixture.CHAINS.value.exponent_factors[CHAIN], tl.float64)
    # The floor keeps a Gaussian negligible at `cancellation.MASKED_DISTANCE`; the ceiling leaves room for a chain.
    limit = get_max_value(mixture.parameters.dtype.element_ty).to(tl.float64) / 2**6
    rate = clamp_min(tl.where(rate > limit, limit, rate), 1 / limit)
    scale = 2 * rate if mixture.CHAINS.value.statistics[CHAIN] == "squared_distance" else rate
    return rate, scale if mixture.CHAINS.value.exponent_factors[CHAIN] == 0 else scale * tl.full((), LN2, tl.float64)


@triton.jit
def store_parameters(mixture, sigmas, width, mean_statistic):
    """Write the parameters of `mixture`, from a tuple with each kernel's float64 σ."""
    parameters = _get_parameters(mixture)
    min_scale = tl.full((), INFINITY, tl.float64)
    smoothness = min_scale
    for chain in tl.static_range(mixture.CHAIN_COUNT):
        rate, scale = _compute_rate(sigmas[mixture.CHAINS.value.first_kernels[chain]], width, mixture, chain)
        tl.store(parameters + FIRST_CHAIN + 2 * chain, rate)
        min_scale = tl.minimum(min_scale, scale)
        smoothness = tl.minimum(smoothness, 2 / (rate * 2 ** mixture.CHAINS.value.lengths[chain]))
    for chain in tl.static_range(mixture.CHAIN_COUNT):
        scale = _compute_rate(sigmas[mixture.CHAINS.value.first_kernels[chain]], width, mixture, chain)[1]
        tl.store(parameters + FIRST_CHAIN + 2 * chain + 1, scale / min_scale)
    tl.store(parameters + COEFFICIENT_SCALE, min_scale)
    tl.store(parameters + SMOOTHNESS, 0.0 if mixture.IS_SINGULAR else smoothness)
    tl.debug_barrier()  # one thread stores the rates, and all load them
    statistic = (tl.full((1,), 0, tl.float64) + mean_statistic).to(parameters.dtype.element_ty)
    tl.store(parameters + SHIFT + tl.arange(0, 1), evaluate_mixture(statistic, mixture)[0])

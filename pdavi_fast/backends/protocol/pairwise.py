"""The calls that sum or store a kernel over pairs of rows.

`kinds`, `scales` and `relative` are a `KernelSpec`. Backward calls take the forward call's `sigmas` instead of the last
two. With `widths` and `counts`, layer l is the next `widths[l]` columns and has the next `counts[l]` kernels, and the
joint kernel is the product over layers of the sum over kernels. A kind with no bandwidth comes with one layer only.

`*batch` in a shape is either nothing or one dimension of at least one entry, on every tensor of the call alike and with
any stride. The entries are independent, and each has its own bandwidth estimate.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import get_widest_dtype
from pdavi_fast.backends.protocol.common import allocate_contiguous, get_accumulator_dtype


def compute_mmd_noise_floor(magnitude: Any, square_sum: Any, epsilon: float) -> Any:
    """Return the bound below which a biased MMD is rounding noise, and is returned as 0.

    Args:
        magnitude: the larger of |f(0)| and |t|, where t is the joint kernel at the mean squared distance, or at the
            mean dot product for a kernel of dot products.
        square_sum: Σ w² over both sides' normalised weights.
        epsilon: of the dtype that the kernels are evaluated in. The sums over pairs are combined in float64.
    """
    return 4 * magnitude * (epsilon * square_sum + torch.finfo(torch.float64).eps)


class KernelMatrixOutputs(NamedTuple):
    kernel: Tensor  # (*batch, n, m), in x's dtype
    sigmas: Tensor  # (*batch, kernels)


class KernelMatrix(NamedTuple):
    """The sum of kernels between x and y, or x and itself. The mean squared distance is over those n·m pairs."""

    x: Tensor  # (*batch, n, d)
    y: Tensor | None  # (*batch, m, d)
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]

    def allocate_outputs(self) -> KernelMatrixOutputs:
        x, (*batch, row_count, _) = self.x, self.x.shape
        kernel = x.new_empty(*batch, row_count, row_count if self.y is None else self.y.shape[-2])
        return KernelMatrixOutputs(kernel, x.new_empty(*batch, len(self.kinds), dtype=get_accumulator_dtype(x)))


class PairGradients(NamedTuple):
    grad_x: Tensor
    grad_y: Tensor


class KernelMatrixBackward(NamedTuple):
    """The gradients of x and y. Without y, `grad_x` is the whole gradient and `grad_y` has no rows.

    `kernel` is the forward result if that is one Gaussian kernel, whose derivative is a multiple of its value, and
    otherwise None. A back end may ignore it and compute the distances again.
    """

    grad: Tensor  # (*batch, n, m)
    kernel: Tensor | None
    x: Tensor
    y: Tensor | None
    kinds: Sequence[str]
    sigmas: Tensor

    def allocate_outputs(self) -> PairGradients:
        x, (*batch, row_count, width) = self.x, self.x.shape
        y_row_count = 0 if self.y is None else self.y.shape[-2]
        return PairGradients(x.new_empty(*batch, row_count, width), x.new_empty(*batch, y_row_count, width))


class MmdOutputs(NamedTuple):
    value: Tensor  # (*batch,)
    sigmas: Tensor  # (*batch, kernels)
    gradient: Tensor  # (*batch, n + m or 0, d)


class Mmd(NamedTuple):
    """MMD² + `offset` under the joint kernel and, `with_gradient`, the gradient of x's rows and then y's.

    The mean squared distance is over each layer of x and y concatenated. Both sides have rows. Weights are
    (*batch, rows) and not yet normalised.
    """

    x: Tensor  # (*batch, n, d)
    y: Tensor  # (*batch, m, d)
    x_weight: Tensor | None
    y_weight: Tensor | None
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]
    widths: Sequence[int]
    counts: Sequence[int]
    unbiased: bool
    offset: float
    with_gradient: bool

    def allocate_outputs(self) -> MmdOutputs:
        *batch, row_count, width = self.x.shape
        value = self.x.new_empty(size=batch, dtype=get_accumulator_dtype(self.x))
        gradient = value.new_empty(*batch, row_count + self.y.shape[-2] if self.with_gradient else 0, width)
        return MmdOutputs(value, value.new_empty(*batch, len(self.kinds)), gradient)


class MmdSettingGradientsOutputs(NamedTuple):
    grad_x_weight: Tensor
    grad_y_weight: Tensor
    grad_sigmas: Tensor


class MmdSettingGradients(NamedTuple):
    """The gradients of `Mmd` for its weights and σs. Only the torch back end has them."""

    x: Tensor
    y: Tensor
    x_weight: Tensor | None
    y_weight: Tensor | None
    kinds: Sequence[str]
    sigmas: Tensor
    widths: Sequence[int]
    counts: Sequence[int]
    unbiased: bool

    def allocate_outputs(self) -> MmdSettingGradientsOutputs:
        shapes, dtype = (self.x.shape[:-1], self.y.shape[:-1], self.sigmas.shape), get_accumulator_dtype(self.x)
        return MmdSettingGradientsOutputs(*(self.x.new_empty(shape, dtype=dtype) for shape in shapes))


class KernelSumOutputs(NamedTuple):
    sums: Tensor
    sigmas: Tensor


class KernelProduct(NamedTuple):
    """K(x, y) @ `values`. The mean squared distance is over the n·m pairs. n, m and k are at least 1."""

    x: Tensor  # (*batch, n, d)
    y: Tensor  # (*batch, m, d)
    values: Tensor  # (*batch, m, k)
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]

    def allocate_outputs(self) -> KernelSumOutputs:
        *batch, row_count, _ = self.x.shape
        sums = self.x.new_empty(*batch, row_count, self.values.shape[-1], dtype=get_accumulator_dtype(self.x))
        return KernelSumOutputs(sums, sums.new_empty(*batch, len(self.kinds)))


class KernelForms(NamedTuple):
    """Σ vᵢvⱼ (k(zᵢ, zⱼ) - t) for each column v of the (n + m, k) `values` less `center`. It takes no batch.

    z is x's rows and then y's, and k is the joint kernel. The sum is over the ordered pairs whose lower index is in
    `range(*band)`, with i = j only if `biased`: twice a band of the upper triangle, which may be empty. n and k are at
    least 1, and m may be 0.

    t is as in `compute_mmd_noise_floor`. Callers combine sums so that it cancels, and it is there to shrink the terms
    and their rounding errors. `center` lets values that take two levels be stored exactly in a half dtype.

    With `cross` the result is the (k, k) matrix Σ uᵢvⱼ (k(zᵢ, zⱼ) - t) for every two columns u and v, in
    `get_widest_dtype`, since callers subtract its entries. Without it, a `biased` sum over the whole triangle that is
    below the noise floor is 0.
    """

    x: Tensor
    y: Tensor
    values: Tensor
    center: float
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]
    widths: Sequence[int]
    counts: Sequence[int]
    biased: bool
    band: Sequence[int]
    cross: bool

    def allocate_outputs(self) -> KernelSumOutputs:
        sigmas, column_count = (
            self.x.new_empty(len(self.kinds), dtype=get_accumulator_dtype(self.x)),
            self.values.shape[1],
        )
        if self.cross:
            return KernelSumOutputs(
                sigmas.new_empty(column_count, column_count, dtype=get_widest_dtype(self.x)), sigmas
            )
        return KernelSumOutputs(sigmas.new_empty(column_count), sigmas)


class KernelSumBackward(NamedTuple):
    """The rows' gradients of Σ (leftᵢ · rightⱼ) k(i, j), under the joint kernel.

    With an empty `band` the pairs are `KernelProduct`'s: `left` is (*batch, n, k) and `right` (*batch, m, k), and
    `biased` is ignored. Otherwise they are `KernelForms`', with no batch: both are (n + m, k), and
    leftᵢ · rightⱼ = leftⱼ · rightᵢ. `biased` then matters for a kernel of dot products, where k(z, z) has a gradient.
    """

    x: Tensor
    y: Tensor
    left: Tensor
    right: Tensor
    kinds: Sequence[str]
    sigmas: Tensor
    widths: Sequence[int]
    counts: Sequence[int]
    biased: bool
    band: Sequence[int]

    def allocate_outputs(self) -> PairGradients:
        return PairGradients(allocate_contiguous(self.x), allocate_contiguous(self.y))


class KernelSumSigmaGradients(KernelSumBackward):
    """The σs' gradients of the sum in `KernelSumBackward`. Only the torch back end has them."""

    def allocate_outputs(self) -> Tensor:  # type: ignore[override]
        return self.x.new_empty(self.sigmas.shape, dtype=get_accumulator_dtype(self.x))


class PairedKernelSumsOutputs(NamedTuple):
    """All in `get_widest_dtype`, so that the backward pass evaluates exactly the same kernels."""

    products: Tensor  # (3,): Σ K′ ∘ L′, Σ K′ ∘ K′ and Σ L′ ∘ L′
    row_sums: Tensor  # (2, n): of K′ and of L′
    shifts: Tensor  # (2,), exact in the accumulator dtype
    sigmas: Tensor  # (kernels,)


class PairedKernelSums(NamedTuple):
    """The sums that HSIC and CKA need, for paired rows of two widths. It takes no batch, and n is at least 1.

    K is the sum of the first `counts[0]` kernels among x's rows, and L that of the other `counts[1]` among y's, each
    with its own mean squared distance. K′ = K - shifts[0] and L′ = L - shifts[1], where the back end chooses shifts
    near the kernels' means. Sums are over all ordered pairs, with i = j only if `biased`.
    """

    x: Tensor  # (n, d)
    y: Tensor  # (n, e)
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    relative: Sequence[bool]
    counts: Sequence[int]
    biased: bool

    def allocate_outputs(self) -> PairedKernelSumsOutputs:
        shapes, dtype = (3, (2, self.x.shape[0]), 2, len(self.kinds)), get_widest_dtype(self.x)
        return PairedKernelSumsOutputs(*(self.x.new_empty(shape, dtype=dtype) for shape in shapes))


class PairedKernelSumsBackward(NamedTuple):
    """The gradient of Σ W⁰ ∘ K for x and that of Σ W¹ ∘ L for y, over the pairs of `PairedKernelSums`.

    The weights are constants: Wˡᵢⱼ = mixing[l, 0] K′ᵢⱼ + mixing[l, 1] L′ᵢⱼ - offsets[l, i] - offsets[l, j]. `mixing`,
    `offsets`, `shifts` and `sigmas` are contiguous and in `get_widest_dtype`. The first two may be far outside
    float32's range only where the gradient is. A side whose `needs_gradient` is False gets a result with no rows.
    """

    mixing: Tensor  # (2, 2)
    offsets: Tensor  # (2, n)
    shifts: Tensor
    x: Tensor
    y: Tensor
    kinds: Sequence[str]
    sigmas: Tensor
    counts: Sequence[int]
    biased: bool
    needs_gradient: Sequence[bool]

    def allocate_outputs(self) -> PairGradients:
        sides = zip((self.x, self.y), self.needs_gradient, strict=True)
        return PairGradients(*(side.new_empty(side.shape[0] if needed else 0, side.shape[1]) for side, needed in sides))


class SignedColumns(NamedTuple):
    """`reference.signed_columns` in x's accumulator dtype. A negative weight raises ValueError on a CPU, else is NaN.

    It spares a small call a dozen of torch's operations. A back end may leave it out, even a forced one.
    """

    x: Tensor
    x_weights: Tensor
    y_weights: Tensor

    def allocate_outputs(self) -> Tensor:
        row_count, column_count = self.x_weights.shape
        return self.x.new_empty(row_count + self.y_weights.shape[0], column_count, dtype=get_accumulator_dtype(self.x))


class MmdTestResult(NamedTuple):
    statistic: Tensor
    p_value: Tensor


class MmdTest(NamedTuple):
    """`KernelForms` calls on any back end. σ is `scales`, or so many median distances; `seed` is on the CPU."""

    x: Tensor
    y: Tensor
    kinds: Sequence[str]
    scales: Sequence[float] | Tensor
    of_median: bool
    permutations: int
    seed: Tensor

    def allocate_outputs(self) -> MmdTestResult:
        return MmdTestResult(*(self.x.new_empty(size=(), dtype=get_accumulator_dtype(self.x)) for _ in range(2)))


class MedianDistance(NamedTuple):
    """Of at least two rows. Only the torch back end has it."""

    x: Tensor
    y: Tensor | None

    def allocate_outputs(self) -> Tensor:
        return self.x.new_empty(size=(), dtype=get_accumulator_dtype(self.x))

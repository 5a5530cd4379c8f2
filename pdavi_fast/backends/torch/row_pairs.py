"""Squared distances or dot products between blocks of rows, and their gradients.

Distances are ‖a‖² + ‖b‖² - 2a·b in float64, which cancels for close pairs. On a CPU those pairs are recomputed from
their differences. Other devices cannot list them without a host synchronisation, so they take differences for all
pairs if they have no float64 or if the kernel is sensitive to small distances, and otherwise for none.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import get_widest_dtype, split_row_blocks

# A pair is close if its squared distance is below this fraction of ‖a‖² + ‖b‖². For all other pairs the relative error
# is about 1e-13 from float64 inputs and 1e-8 from the others.
FLOAT64_CLOSE_PAIR_RATIO = 2.0**-10
CLOSE_PAIR_RATIO = 2.0**-26

Index = tuple[Tensor, ...]


class PairStatistics(NamedTuple):
    """One block of `reference.compute_pair_statistics`."""

    rows: slice
    columns: slice
    values: Tensor  # (*batch, rows, columns)
    close_pairs: Tensor | None = None  # (count, values.ndim): indices of the values that come from differences


class RowPairs:
    """The pairs of a row of x with a row of y, or with another row of x if y is None.

    Args:
        x: (*batch, n, d).
        y: (*batch, m, d), or None.
        radial: whether the statistic is the squared distance, as opposed to the dot product divided by d.
        needs_differences: whether close pairs must be accurate even on a device that cannot list them.
    """

    def __init__(self, x: Tensor, y: Tensor | None, *, radial: bool, needs_differences: bool) -> None:
        dtype = get_widest_dtype(x)
        self.x = x.to(dtype)
        self.y = self.x if y is None else y.to(dtype)
        self.radial, self.dot_product_scale = radial, 1 / max(x.shape[-1], 1)
        self.uses_differences = dtype is not torch.float64 or (needs_differences and not x.is_cpu)
        self.close_pair_ratio = FLOAT64_CLOSE_PAIR_RATIO if x.dtype is torch.float64 else CLOSE_PAIR_RATIO
        if radial and not self.uses_differences:
            # The origin is the median of three rows: one outlier cannot move it, and identical rows become exactly 0.
            origin = self.x[..., :3, :].sort(-2).values[..., :2, :][..., -1:, :].sum(-2, keepdim=True)
            self.centered_x = self.x - origin.nan_to_num_(0, 0, 0)
            self.centered_y = self.centered_x if y is None else self.y - origin
            self.y_norms = self.centered_y.square().sum(-1).unsqueeze(-2)

    def compute_statistics(self, rows: slice, columns: slice) -> PairStatistics:
        if not self.radial:
            products = self.x[..., rows, :] @ self.y[..., columns, :].mT
            return PairStatistics(rows, columns, products.mul_(self.dot_product_scale))
        if self.uses_differences:
            parts = [differences.square_().sum(-1) for _, differences in self._iterate_differences(rows, columns)]
            return PairStatistics(rows, columns, torch.cat(parts, -2))
        x, y = self.centered_x[..., rows, :], self.centered_y[..., columns, :]
        norms = x.square().sum(-1, keepdim=True) + self.y_norms[..., columns]
        distances = (x @ y.mT).mul_(-2).add_(norms)
        if not x.is_cpu:  # a distance below the rounding error of the norms belongs to equal rows
            is_noise = distances < norms.mul_(16 * torch.finfo(torch.float64).eps)
            return PairStatistics(rows, columns, distances.masked_fill_(is_noise, 0))
        block = PairStatistics(rows, columns, distances, (distances < norms.mul_(self.close_pair_ratio)).nonzero())
        for index, differences in self._iterate_close_pairs(block):
            distances[index] = differences.square_().sum(-1)
        return block

    def accumulate_gradients(
        self, block: PairStatistics, coefficients: Tensor, grad_x: Tensor, grad_y: Tensor | None
    ) -> None:
        """Add the gradients of Σ `coefficients` ∘ `block.values` to `grad_x` and `grad_y`. Modifies `coefficients`."""
        rows, columns = block.rows, block.columns
        grad_x, grad_y = grad_x[..., rows, :], None if grad_y is None else grad_y[..., columns, :]
        if not self.radial:
            grad_x.add_(coefficients @ self.y[..., columns, :], alpha=self.dot_product_scale)
            if grad_y is not None:
                grad_y.add_(coefficients.mT @ self.x[..., rows, :], alpha=self.dot_product_scale)
            return
        if self.uses_differences:
            for part, differences in self._iterate_differences(rows, columns):
                terms = differences.mul_(coefficients[..., part, :, None])
                grad_x[..., part, :].add_(terms.sum(-2), alpha=2)
                if grad_y is not None:
                    grad_y.sub_(terms.sum(-3), alpha=2)
            return
        for index, differences in self._iterate_close_pairs(block):
            terms = differences.mul_(2 * coefficients[index][:, None])
            coefficients[index] = 0
            grad_x.index_put_(index[:-1], terms, accumulate=True)
            if grad_y is not None:
                grad_y.index_put_((*index[:-2], index[-1]), -terms, accumulate=True)
        x, y = self.centered_x[..., rows, :], self.centered_y[..., columns, :]
        grad_x.add_(_sum_weighted_differences(coefficients, x, y), alpha=2)
        if grad_y is not None:
            grad_y.add_(_sum_weighted_differences(coefficients.mT, y, x), alpha=2)

    def _iterate_differences(self, rows: slice, columns: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yield each part of `rows` with its differences xᵢ - yⱼ, of shape (*batch, part, columns, d)."""
        x, y = self.x[..., rows, :], self.y[..., None, columns, :]
        for part in split_row_blocks(x, y.numel(), dim=-2):
            yield part, x[..., part, None, :] - y

    def _iterate_close_pairs(self, block: PairStatistics) -> Iterator[tuple[Index, Tensor]]:
        """Yield each part of `block.close_pairs` as an index into `block.values`, with its differences xᵢ - yⱼ."""
        if block.close_pairs is None or not len(block.close_pairs):
            return
        x, y = self.x[..., block.rows, :], self.y[..., block.columns, :]
        for part in split_row_blocks(block.close_pairs, x.shape[-1]):
            index = block.close_pairs[part].unbind(1)
            yield index, x[index[:-1]] - y[(*index[:-2], index[-1])]


def _sum_weighted_differences(coefficients: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return Σⱼ coefficientsᵢⱼ (xᵢ - yⱼ)."""
    return (x * coefficients.sum(-1, keepdim=True)).sub_(coefficients @ y)

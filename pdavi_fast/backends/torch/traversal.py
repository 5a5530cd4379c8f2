"""The block traversal that every pairwise call shares: a joint kernel and its derivatives, for any family."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.blocks import split_row_blocks
from pdavi_fast.backends.torch.row_pairs import PairStatistics, RowPairs
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, has_distance_statistic, is_radial, split_kinds


class LayerBlock:
    """One layer's sum of kernels on a block of pairs, and the terms of its derivatives."""

    def __init__(self, statistics: PairStatistics, kinds: Sequence[str], sigmas: Tensor) -> None:
        self.statistics, self.kinds = statistics, kinds
        self.arguments: list[Tensor] = []
        self.derivatives: list[Tensor] = []
        for index, kind in enumerate(kinds):
            argument = reference.compute_kernel_argument(statistics.values, kind, sigmas[..., index, None, None])
            value, derivative = KERNEL_FORMULAS[kind].compute_value_and_derivative(argument)
            self.kernel: Tensor = self.kernel + value if index else value
            self.arguments.append(argument)
            self.derivatives.append(derivative)

    def iterate_log_derivatives(self) -> Iterator[Tensor]:
        """Yield each radial kernel's derivative by the logarithm of the squared distance."""
        for kind, argument, derivative in zip(self.kinds, self.arguments, self.derivatives, strict=True):
            product = argument.clamp_max(torch.finfo(argument.dtype).max).mul_(derivative)  # avoids inf · 0
            yield product.mul_(0.5) if KERNEL_FORMULAS[kind].statistic == "distance" else product

    def compute_derivative(self) -> Tensor:
        """Return the derivative of `kernel` by the pair statistic, or 0 for equal rows under a radial kernel."""
        if not is_radial(self.kinds):
            return self.derivatives[0]
        total = functools.reduce(Tensor.add_, self.iterate_log_derivatives())
        return reference.divide_or_zero(total, self.statistics.values)


class KernelBlock(NamedTuple):
    rows: slice
    columns: slice
    kernel: Tensor  # (*batch, rows, columns): the joint kernel
    layers: list[LayerBlock]

    def iterate_layer_weights(self, weights: Tensor) -> Iterator[tuple[LayerBlock, Tensor]]:
        """Yield each layer with the gradient of Σ `weights` ∘ `kernel` by that layer's kernel."""
        for layer in self.layers:
            yield layer, math.prod((other.kernel for other in self.layers if other is not layer), start=weights)


class KernelTraversal:
    """The joint kernel between the rows of x and of y, or of x and itself if y is None.

    Args:
        x: (*batch, n, d).
        y: (*batch, m, d), or None.
        kinds: as in `KernelSpec`.
        scales: as in `KernelSpec`.
        relative: as in `KernelSpec`. By default `scales` are the σs.
        widths: each layer's column count. By default there is one layer.
        counts: each layer's kernel count.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor | None,
        kinds: Sequence[str],
        scales: Sequence[float] | Tensor,
        relative: Sequence[bool] = (),
        *,
        widths: Sequence[int] = (),
        counts: Sequence[int] = (),
    ) -> None:
        self.widths, self.counts = list(widths or [x.shape[-1]]), list(counts or [len(kinds)])
        self.layer_kinds = split_kinds(kinds, self.counts)
        y_layers = [None] * len(self.widths) if y is None else y.split(self.widths, -1)
        self.layers = [
            RowPairs(x_layer, y_layer, radial=is_radial(kinds), needs_differences=has_distance_statistic(layer_kinds))
            for x_layer, y_layer, layer_kinds in zip(x.split(self.widths, -1), y_layers, self.layer_kinds, strict=True)
        ]
        self.dtype = self.layers[0].x.dtype
        self.sigmas = self._resolve_sigmas(scales, relative)
        self.layer_sigmas = self.sigmas.split(self.counts, -1)

    @functools.cached_property
    def mean_statistics(self) -> list[Tensor]:
        return [reference.compute_mean_statistic(layer.x, layer.y, self.layer_kinds[0]) for layer in self.layers]

    def _resolve_sigmas(self, scales: Sequence[float] | Tensor, relative: Sequence[bool]) -> Tensor:
        if isinstance(scales, Tensor):
            sigmas = list(scales.to(self.dtype).unbind(-1))
        else:
            rows = self.layers[0].x
            sigmas = [rows.new_full(rows.shape[:-2], scale) for scale in scales]
        layer_indices = [index for index, count in enumerate(self.counts) for _ in range(count)]
        for index, is_relative in enumerate(relative):
            if is_relative:
                sigmas[index] = (sigmas[index] * self.mean_statistics[layer_indices[index]]).sqrt()
        return torch.stack(sigmas, -1)

    def compute_shift(self) -> Tensor:
        """Return the joint kernel at the mean pair statistics, of shape (*batch,)."""
        layers = zip(self.mean_statistics, self.layer_kinds, self.layer_sigmas, strict=True)
        sums = [reference.evaluate_kernel_sum(mean[..., None, None], kinds, sigmas) for mean, kinds, sigmas in layers]
        return math.prod(sums[1:], start=sums[0])[..., 0, 0]

    def compute_magnitude(self) -> Tensor:
        """Return the `magnitude` argument of `compute_mmd_noise_floor`."""
        at_zero = math.prod(sum(KERNEL_FORMULAS[kind].value_at_zero for kind in kinds) for kinds in self.layer_kinds)
        return self.compute_shift().abs().clamp_min(abs(at_zero))

    def evaluate_block(self, rows: slice, columns: slice) -> KernelBlock:
        layers = [
            LayerBlock(layer.compute_statistics(rows, columns), kinds, sigmas)
            for layer, kinds, sigmas in zip(self.layers, self.layer_kinds, self.layer_sigmas, strict=True)
        ]
        kernel = math.prod((layer.kernel for layer in layers[1:]), start=layers[0].kernel)
        return KernelBlock(rows, columns, kernel, layers)

    def iterate_blocks(self, band: Sequence[int] = ()) -> Iterator[KernelBlock]:
        """Yield blocks that cover all pairs or, with a `band`, those rows from their block's diagonal on."""
        x, y = self.layers[0].x, self.layers[0].y
        start, stop = band or (0, x.shape[-2])
        for block in split_row_blocks(x[..., start:stop, :], y.shape[:-1].numel() * sum(self.counts), dim=-2):
            rows = slice(start + block.start, min(start + block.stop, stop))
            yield self.evaluate_block(rows, slice(rows.start if band else 0, None))

    def allocate_gradient(self, rows: Tensor) -> Tensor:
        """Return zeros of the shape of `rows`, for `accumulate_gradients`."""
        return rows.new_zeros(rows.shape, dtype=self.dtype)

    def accumulate_gradients(self, block: KernelBlock, weights: Tensor, grad_x: Tensor, grad_y: Tensor | None) -> None:
        """Add the gradients of Σ `weights` ∘ `block.kernel` to `grad_x` and `grad_y`, which may be one tensor."""
        x_layers = grad_x.split(self.widths, -1)
        y_layers = [None] * len(self.widths) if grad_y is None else grad_y.split(self.widths, -1)
        for index, (layer, layer_weights) in enumerate(block.iterate_layer_weights(weights)):
            coefficients = layer_weights * layer.compute_derivative()
            self.layers[index].accumulate_gradients(layer.statistics, coefficients, x_layers[index], y_layers[index])

    def compute_sigma_gradients(self, block: KernelBlock, weights: Tensor) -> Tensor:
        """Return the (*batch, kernels) gradients of Σ `weights` ∘ `block.kernel` by the σs."""
        sums = [
            (layer_weights * derivative).sum((-2, -1))
            for layer, layer_weights in block.iterate_layer_weights(weights)
            for derivative in layer.iterate_log_derivatives()
        ]
        return reference.divide_or_zero(-2 * torch.stack(sums, -1), self.sigmas)

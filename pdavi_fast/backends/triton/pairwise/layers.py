"""Prepares the layers of a joint kernel, and columns of values, for a traversal. A sum of kernels has one layer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.triton.pairwise.bandwidths import compute_center_and_mixture
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs
from pdavi_fast.backends.triton.pairwise.mixture import SHIFT, KernelMixture
from pdavi_fast.backends.triton.pairwise.reduction import OutputRows, get_output_rows
from pdavi_fast.backends.triton.pairwise.split_precision import (
    SplitPrecisionMatrix,
    SplitRows,
    split_columns,
    split_rows,
)
from pdavi_fast.kernel_spec import KernelSpec


class Layer(NamedTuple):
    inputs: ConcatenatedInputs
    center: Tensor | None
    mixture: KernelMixture
    planes: SplitRows | None  # None where all pairs take direct differences
    gradients: OutputRows | None

    def get_shift(self) -> Tensor:
        """Return the (batch size,) sum of the kernels at the mean statistic."""
        return self.mixture.parameters[:, SHIFT.value]


class Columns(NamedTuple):
    """A matrix with a row for each row of x and of y."""

    inputs: ConcatenatedInputs
    center: Tensor
    planes: SplitPrecisionMatrix | None


def _split_last_dimension(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return [tensor] if len(sizes) == 1 else tensor.split(list(sizes), -1)


def split_inputs(x: Tensor, y: Tensor | None, widths: Sequence[int]) -> list[ConcatenatedInputs]:
    y_layers = [None] * len(widths) if y is None else _split_last_dimension(y, widths)
    return list(map(ConcatenatedInputs, _split_last_dimension(x, widths), y_layers))


def split_gradients(grad_x: Tensor, grad_y: Tensor, widths: Sequence[int]) -> list[OutputRows | None]:
    return list(map(get_output_rows, _split_last_dimension(grad_x, widths), _split_last_dimension(grad_y, widths)))


def get_fixed_spec(kinds: Sequence[str], sigmas: Tensor) -> KernelSpec:
    """Return the kernels of a backward call."""
    return KernelSpec(kinds, sigmas, [False] * len(kinds))


def prepare_layers(
    layer_inputs: Sequence[ConcatenatedInputs],
    spec: KernelSpec,
    *,
    counts: Sequence[int],
    across: bool,
    sigmas: Tensor | None = None,
    gradients: Sequence[OutputRows | None] | None = None,
    needs_shift: bool = False,
    needs_statistics: bool = True,
) -> list[Layer]:
    """Return each layer's bandwidths and planes.

    Args:
        counts: the number of kernels in each layer.
        across: the pairs are x's rows against y's, instead of all rows against all.
        sigmas: receives each kernel's σ.
        gradients: receives each layer's gradient.
        needs_shift: the operation uses `LayerValues`' shifts.
        needs_statistics: the traversal computes distances or dot products.
    """
    x_count, y_count = layer_inputs[0].x_count, layer_inputs[0].y_count
    pair_count = x_count * y_count if across else (x_count + y_count) ** 2
    uses_tensor_cores = any(inputs.uses_tensor_cores(pair_count) for inputs in layer_inputs)
    layers = []
    for index, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        inputs, layer_spec, layer_sigmas = layer_inputs[index], spec, sigmas
        if len(counts) > 1:
            scales = spec.scales[..., first:end] if isinstance(spec.scales, Tensor) else spec.scales[first:end]
            layer_spec = KernelSpec(spec.kinds[first:end], scales, spec.relative[first:end])
            layer_sigmas = None if sigmas is None else sigmas[..., first:end]
        needs_moments = uses_tensor_cores or needs_shift or any(layer_spec.relative)
        center, mixture = compute_center_and_mixture(
            inputs, layer_spec, across=across, sigmas=layer_sigmas, needs_moments=needs_moments
        )
        outputs, planes = gradients[index] if gradients and inputs.width else None, None
        if uses_tensor_cores and center is not None:
            planes = split_rows(
                inputs, center, mixture, for_statistics=needs_statistics, for_gradient=outputs is not None
            )
        layers.append(Layer(inputs, center, mixture, planes, outputs))
    return layers


def prepare_columns(
    layer: Layer, x_rows: Tensor, y_rows: Tensor, *, center: float = 0.0, allows_one_part: bool = False
) -> Columns:
    """Return the matrix less `center`. With `allows_one_part`, exact bfloat16 values take a single plane."""
    inputs = ConcatenatedInputs(x_rows, y_rows, accumulator_dtype=layer.inputs.accumulator_dtype)
    centers = inputs.allocate(inputs.pitch).fill_(center)
    parts = 1 if allows_one_part and y_rows.dtype is torch.bfloat16 and center == 0 else 2
    return Columns(inputs, centers, split_columns(inputs, centers, parts=parts) if layer.planes else None)


def rotate_layers(layers: list[Layer]) -> Iterator[list[Layer]]:
    """Yield the layers with each in turn at the end, in the given order first.

    A traversal computes the last layer's gradient alone, so that memory does not grow with the layers.
    """
    for index in reversed(range(len(layers))):
        yield [*layers[:index], *layers[index + 1 :], layers[index]]

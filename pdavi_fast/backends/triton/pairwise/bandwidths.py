"""The rows' centre and mean squared distance, and the bandwidths that follow from them."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import INFINITY, decode_float, load_as, load_matrix_tile, make_indices
from pdavi_fast.backends.triton.launch import count_tiles, declare_kernel, encode_float, launch_kernel
from pdavi_fast.backends.triton.pairwise.inputs import (
    ConcatenatedInputs,
    get_batch_index,
    get_matrix_from,
    get_padded_count,
)
from pdavi_fast.backends.triton.pairwise.mixture import KernelMixture, allocate_mixture, store_parameters
from pdavi_fast.kernel_spec import KernelSpec

# Up to MOMENT_PROGRAMS programs sum each side, in tiles of TILE × TILE. One then adds their sums, FINAL_TILE at a time.
MOMENT_PROGRAMS, TILE, FINAL_TILE = 256, tl.constexpr(64), 4096


@triton.jit
def _load_origin(source, k, x_count):
    """Return the columns k of x's first row. Moments about it are exactly 0 for equal rows."""
    pointers = source.x + get_batch_index() * source.x_batch_stride + k * source.x_column_stride
    return load_as(pointers, (k < source.width) & (x_count > 0), tl.float64)


@triton.jit
def _get_side_moments(moments, side, piece_count, pitch):
    """`moments` is (batch size, side, power - 1, piece, column)."""
    return moments + (2 * get_batch_index() + side) * 2 * piece_count * pitch


@declare_kernel
def _compute_moments_kernel(source, moments, x_count: tl.int64, y_count: tl.int64, piece_count: tl.int64, pitch):
    program, stripe_count = tl.program_id(0).to(tl.int64), tl.cdiv(pitch, TILE)
    k = make_indices(program % stripe_count * TILE, TILE)
    piece, side = program // stripe_count % piece_count, program // stripe_count // piece_count
    matrix, row_count = get_matrix_from(source, side * get_padded_count(x_count), x_count, y_count)
    origin = _load_origin(source, k, x_count)[None, :]
    sums = tl.full((TILE, TILE), 0, tl.float64)
    squares = sums
    for start in range(piece * TILE, row_count, piece_count * TILE):
        i = make_indices(start, TILE)
        offsets = load_matrix_tile(matrix, i, k, row_count, source.width, tl.float64) - origin
        offsets = tl.where((i < row_count)[:, None], offsets, 0.0)
        sums += offsets
        squares += offsets * offsets
    pointers = _get_side_moments(moments, side, piece_count, pitch) + piece * pitch + k
    tl.store(pointers, tl.sum(sums, 0), k < pitch)
    tl.store(pointers + piece_count * pitch, tl.sum(squares, 0), k < pitch)


@triton.jit
def _sum_pieces(moments, side, row_count, piece_count, k, pitch, PIECES: tl.constexpr):
    matrix = _get_side_moments(moments, side, piece_count, pitch)
    piece, written_count = make_indices(0, PIECES), tl.where(row_count > 0, piece_count, 0)
    sums = load_matrix_tile((matrix, pitch, 1), piece, k, written_count, pitch, tl.float64)
    squares = load_matrix_tile((matrix + piece_count * pitch, pitch, 1), piece, k, written_count, pitch, tl.float64)
    return tl.sum(sums, 0), tl.sum(squares, 0)


@declare_kernel
def _finalize_moments_kernel(
    source, moments, center, mixture, sigmas, scale_tensor, encoded_scales, sigma_batch_stride: tl.int64,
    scale_batch_stride: tl.int64, scale_stride: tl.int64, x_count: tl.int64, y_count: tl.int64, piece_count: tl.int64,
    pitch, RELATIVE: tl.constexpr, ACROSS: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    batch, statistics = get_batch_index(), tl.full((COLUMNS,), 0, tl.float64)
    if moments is not None:
        for start in range(0, pitch, COLUMNS):
            k = make_indices(start, COLUMNS)
            x_sums, x_squares = _sum_pieces(moments, 0, x_count, piece_count, k, pitch, PIECES)
            y_sums, y_squares = _sum_pieces(moments, 1, y_count, piece_count, k, pitch, PIECES)
            origin, mean = _load_origin(source, k, x_count), (x_sums + y_sums) / (x_count + y_count)
            x_mean, y_mean = x_sums / x_count if ACROSS else mean, y_sums / y_count if ACROSS else mean
            if not mixture.IS_RADIAL:
                statistics += (origin + x_mean) * (origin + y_mean)
            elif ACROSS:
                statistics += x_squares / x_count + y_squares / y_count - 2 * x_mean * y_mean
            else:
                statistics += 2 * ((x_squares + y_squares) / (x_count + y_count) - mean * mean)
            mean = (mean + origin).to(center.dtype.element_ty)
            # A centre of 0 in a column that is not finite keeps a NaN from spreading to the other rows.
            tl.store(center + batch * pitch + k, tl.where(tl.abs(mean) < INFINITY, mean, 0.0), k < pitch)
    mean_statistic, bandwidths = tl.sum(statistics), ()
    for index in tl.static_range(len(RELATIVE)):
        if scale_tensor is None:
            sigma = decode_float(encoded_scales[index])
        else:
            sigma = load_as(scale_tensor + batch * scale_batch_stride + index * scale_stride, True, tl.float64)
        if RELATIVE[index]:
            sigma = tl.sqrt(sigma * mean_statistic)
        if sigmas is not None:
            tl.store(sigmas + batch * sigma_batch_stride + index, sigma)
        bandwidths += (sigma,)  # type: ignore[assignment]
    store_parameters(mixture, bandwidths, source.width, mean_statistic)


def compute_center_and_mixture(
    inputs: ConcatenatedInputs, spec: KernelSpec, *, across: bool, sigmas: Tensor | None, needs_moments: bool
) -> tuple[Tensor | None, KernelMixture]:
    """Return the (batch size, pitch) mean of all rows, and the mixture of `spec`.

    Args:
        across: the mean squared distance is from x to y, instead of among all rows.
        sigmas: receives each kernel's σ.
        needs_moments: if False no σ is relative, there is no centre, and the mixture's shift is not meaningful.
    """
    stripe_count = count_tiles(inputs.pitch, TILE.value)
    max_piece_count = max(MOMENT_PROGRAMS // triton.next_power_of_2(stripe_count), 1)
    if inputs.batch_size > 1:  # the batch fills the GPU, and each entry has a finalising program
        max_piece_count = min(max_piece_count, 8)
    piece_count = min(count_tiles(max(inputs.x_count, inputs.y_count, 1), TILE.value), max_piece_count)
    mixture, center, moments = allocate_mixture(inputs, spec), None, None
    shared = {"source": inputs.source, "piece_count": piece_count, "pitch": inputs.pitch, **inputs.launch_arguments}
    if needs_moments:
        center, moments = (
            inputs.allocate(inputs.pitch),
            inputs.allocate(4 * piece_count, inputs.pitch, dtype=torch.float64),
        )
        program_count = (2 if inputs.y_count else 1) * piece_count * stripe_count
        launch_kernel(_compute_moments_kernel, program_count, moments=moments, **shared, num_warps=8)
    scales: dict[str, Any] = {"scale_tensor": None, "encoded_scales": None, "scale_batch_stride": 0, "scale_stride": 0}
    if isinstance(spec.scales, Tensor):
        scales["scale_tensor"] = spec.scales
        scales["scale_batch_stride"], scales["scale_stride"] = (0, *spec.scales.stride())[-2:]
    else:
        scales["encoded_scales"] = tuple(map(encode_float, spec.scales))
    launch_kernel(
        _finalize_moments_kernel, 1, moments=moments, center=center, mixture=mixture, sigmas=sigmas, **scales, **shared,
        sigma_batch_stride=0 if sigmas is None else sigmas.stride(0), RELATIVE=tuple(spec.relative), ACROSS=across,
        PIECES=max_piece_count, COLUMNS=min(FINAL_TILE // max_piece_count, 512), num_warps=8,
    )  # fmt: skip
    return center, mixture

"""Pseudo-labels: the divergences of a bounded block of rows, turned into class probabilities in place."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.blocks import split_row_blocks
from pdavi_fast.backends.protocol import JsDivergence, PseudoLabel, PseudoLabelOutputs
from pdavi_fast.backends.triton.elements import (
    INFINITY,
    LN2,
    load_matrix_tile,
    load_setting,
    make_indices,
    store_matrix_tile,
)
from pdavi_fast.backends.triton.js_divergence import js_divergence
from pdavi_fast.backends.triton.launch import (
    choose_row_tile,
    count_tiles,
    declare_kernel,
    get_setting_arguments,
    launch_kernel,
    run_on_call_device,
)


@declare_kernel
def _pseudo_label_forward_probabilities_kernel(
    block, labels, confidence, temperature, temperature_stride: tl.int64, temperature_number: tl.float64, threshold,
    threshold_stride: tl.int64, threshold_number: tl.float64, row_count: tl.int64, class_count, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = block.dtype.element_ty
    i = make_indices(tl.program_id(0).to(tl.int64) * ROWS, ROWS)
    inverse_temperature = 1 / (
        load_setting(temperature, temperature_stride, temperature_number, i, row_count, ACC_DTYPE)[:, None] * LN2
    )
    min_divergence, label = tl.full((ROWS,), INFINITY, ACC_DTYPE), tl.full((ROWS,), 0, tl.int64)
    for start in range(0, class_count, COLUMNS):
        j = make_indices(start, COLUMNS)
        divergence = load_matrix_tile((block, class_count, 1), i, j, row_count, class_count, ACC_DTYPE)
        divergence = tl.where((j < class_count)[None, :] & (divergence == divergence), divergence, INFINITY)
        tile_min, column = tl.min(divergence, 1, return_indices=True)
        label = tl.where(tile_min < min_divergence, start + column.to(tl.int64), label)
        min_divergence = tl.minimum(min_divergence, tile_min)
    total = tl.full((ROWS,), 0, ACC_DTYPE)
    for start in range(0, class_count, COLUMNS):
        j = make_indices(start, COLUMNS)
        divergence = load_matrix_tile((block, class_count, 1), i, j, row_count, class_count, ACC_DTYPE)
        e = tl.exp((min_divergence[:, None] - divergence) * inverse_temperature)
        total += tl.sum(tl.where((j < class_count)[None, :], e, 0.0), 1)
    max_probability = 1 / total
    tl.store(labels + i, label, i < row_count)
    tl.store(confidence + i, max_probability, i < row_count)
    mass_scale = tl.where(
        max_probability >= load_setting(threshold, threshold_stride, threshold_number, i, row_count, ACC_DTYPE),
        max_probability,
        max_probability * 0,
    )
    for start in range(0, class_count, COLUMNS):
        j = make_indices(start, COLUMNS)
        divergence = load_matrix_tile((block, class_count, 1), i, j, row_count, class_count, ACC_DTYPE)
        e = tl.exp((min_divergence[:, None] - divergence) * inverse_temperature)
        tl.debug_barrier()  # every thread has read what another may overwrite
        store_matrix_tile(block, i, j, row_count, class_count, e * mass_scale[:, None])


@run_on_call_device
def pseudo_label(call: PseudoLabel) -> PseudoLabelOutputs:
    outputs = call.allocate_outputs()

    def label_block(rows: slice) -> Tensor:
        block = js_divergence(JsDivergence(call.x[rows], call.centers, from_logits=True))
        tile = choose_row_tile(block)
        launch_kernel(
            _pseudo_label_forward_probabilities_kernel, count_tiles(len(block), tile["ROWS"]), block=block,
            labels=outputs.labels[rows], confidence=outputs.confidence[rows],
            **get_setting_arguments("temperature", call.temperature),
            **get_setting_arguments("threshold", call.threshold), row_count=len(block), class_count=len(call.centers),
            **tile,
        )  # fmt: skip
        return block.sum(0, dtype=block.dtype)

    first_rows, *remaining_rows = split_row_blocks(call.x, sum(call.centers.shape))
    total = label_block(first_rows)
    for rows in remaining_rows:
        total = total.double() + label_block(rows)
    return outputs._replace(class_mass=total.to(outputs.class_mass.dtype))

"""Operators as 0.1.0 and 0.2.0 declared them, for the programs that `torch.export` saved with those versions.

A saved program names each operator with its overload and unpacks its results by position. So a schema that has been
released never changes: its successor gets an overload of its own, and the old one stays here and calls it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops.operator import LIBRARY

_OPERATORS = torch.ops.pdavi_fast


def _build_gaussian_spec(scales: Tensor, relative: Sequence[bool]) -> KernelSpec:
    return KernelSpec(["gaussian"] * len(relative), scales, relative)


def _run_gaussian_kernel(x: Tensor, y: Tensor | None, scale: Tensor, relative: bool) -> tuple[Tensor, ...]:
    kernel, sigmas = _OPERATORS.kernel_matrix.default(x, y, *_build_gaussian_spec(scale.reshape(1), [relative]))
    return kernel, sigmas[0].clone()


def _run_pooled_mmd(*arguments: Any) -> tuple[Tensor, ...]:
    return _OPERATORS.mmd.families(*arguments[:4], *_build_gaussian_spec(*arguments[4:6]), *arguments[6:])


def _run_mmd(x: Tensor, y: Tensor, *options: Any) -> tuple[Tensor, ...]:
    value, sigmas, gradient = _run_pooled_mmd(x, y, *options)
    return value, sigmas, gradient[: x.shape[0]].clone(), gradient[x.shape[0] :].clone()


def _run_kernel_product(x: Tensor, y: Tensor, values: Tensor, *bandwidths: Any) -> tuple[Tensor, ...]:
    return _OPERATORS.kernel_product.families(x, y, values, *_build_gaussian_spec(*bandwidths))


def _run_kernel_forms(*arguments: Any) -> tuple[Tensor, ...]:
    spec = _build_gaussian_spec(*arguments[4:6])
    return _OPERATORS.kernel_forms.families(*arguments[:4], *spec, *arguments[6:], cross=False)


def _run_mmd_test(x: Tensor, y: Tensor, scales: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _OPERATORS.mmd_test.families(x, y, ["gaussian"] * len(scales), scales, *options)


def _run_cross_entropy_entropy(*arguments: Any) -> tuple[Tensor, ...]:
    return _OPERATORS.cross_entropy_entropy.one_pass(*arguments, with_gradient=False)[:2]


_IMPLEMENTATIONS: dict[str, Any] = {
    "gaussian_kernel(Tensor x, Tensor? y, Tensor scale, bool relative) -> (Tensor, Tensor)": _run_gaussian_kernel,
    "mmd(Tensor x, Tensor y, Tensor? x_weight, Tensor? y_weight, Tensor scales, bool[] relative, SymInt[] widths, "
    "int[] counts, bool unbiased, Scalar offset, bool with_gradient) -> (Tensor, Tensor, Tensor, Tensor)": _run_mmd,
    "mmd.pooled(Tensor x, Tensor y, Tensor? x_weight, Tensor? y_weight, Tensor scales, bool[] relative, "
    "SymInt[] widths, SymInt[] counts, bool unbiased, Scalar offset, bool with_gradient) "
    "-> (Tensor, Tensor, Tensor)": _run_pooled_mmd,
    "kernel_product(Tensor x, Tensor y, Tensor values, Tensor scales, bool[] relative) "
    "-> (Tensor, Tensor)": _run_kernel_product,
    "kernel_forms(Tensor x, Tensor y, Tensor values, Scalar center, Tensor scales, bool[] relative, SymInt[] widths, "
    "SymInt[] counts, bool biased, SymInt[] band) -> (Tensor, Tensor)": _run_kernel_forms,
    "mmd_test(Tensor x, Tensor y, Tensor scales, bool of_median, int permutations, Tensor seed) "
    "-> (Tensor, Tensor)": _run_mmd_test,
    "cross_entropy_entropy(Tensor logits, Tensor target, Tensor? class_weight, Tensor? sample_weight, "
    "Tensor entropy_weight, int ignore_index, float label_smoothing, int reduction) -> (Tensor, Tensor)": (
        _run_cross_entropy_entropy
    ),
}
for schema, function in _IMPLEMENTATIONS.items():
    LIBRARY.define(schema)
    LIBRARY.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")

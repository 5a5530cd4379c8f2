"""Each back end's kernel sums against their definitions in the protocol, including bands, layers and batches."""

import math
from typing import NamedTuple

import pytest
import torch

from pdavi_fast import reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.protocol import (
    KernelForms,
    KernelProduct,
    KernelSumBackward,
    PairedKernelSums,
    PairedKernelSumsBackward,
)
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec, split_kinds
from tests.support import assert_all_within, assert_within, deterministic, leaves, make_paired_samples, two_samples

# A few terms of random sign cancel, and each has a relative error of about 5e-6 on tensor cores.
SIGNED_SUM_BOUND = 2e-5


class Case(NamedTuple):
    kinds: list[str]
    x_row_count: int
    y_row_count: int
    widths: list[int]
    counts: list[int]
    column_count: int

    def build_spec(self):
        if not KERNEL_FORMULAS[self.kinds[0]].has_bandwidth:
            return KernelSpec(self.kinds, scales=[1.0], relative=[False])
        return KernelSpec(self.kinds, scales=[0.5, 1.0, 3.0][: len(self.kinds)], relative=[True] * len(self.kinds))

    def make_rows(self):
        return two_samples(self.x_row_count, self.y_row_count, sum(self.widths))

    def list_bands(self):
        row_count = self.x_row_count + self.y_row_count
        return [(0, row_count), (0, row_count // 3), (row_count // 3, row_count - 1), (1, 1)]


GAUSSIANS, MIXED = ["gaussian"] * 3, ["laplace", "cauchy", "imq"]
SMALL_CASES = {
    "gaussian-two-layers": Case(GAUSSIANS, 9, 14, [5, 19], [2, 1], 3),
    "mixed-two-layers": Case(MIXED, 9, 14, [5, 19], [2, 1], 3),
    "polynomial": Case(["polynomial"], 9, 14, [5], [1], 3),
}
# Most of these span several tiles of rows and of columns.
EXTENSIVE_CASES = {
    "gaussian-two-rows": Case(GAUSSIANS, 1, 1, [3], [3], 1),
    "gaussian-many-rows": Case(GAUSSIANS, 130, 101, [35], [3], 67),
    "gaussian-many-columns": Case(GAUSSIANS, 70, 90, [4], [3], 270),
    "mixed-many-rows": Case(MIXED, 130, 101, [35], [3], 67),
    "energy-many-rows": Case(["energy"], 130, 101, [35], [1], 5),
    "polynomial-many-rows": Case(["polynomial"], 130, 101, [35], [1], 5),
}
every_case = pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in SMALL_CASES.items()]
    + [pytest.param(case, id=name, marks=pytest.mark.extensive) for name, case in EXTENSIVE_CASES.items()],
)


def run_call(name, call, device):
    call = type(call)(*(value.to(device) if isinstance(value, torch.Tensor) else value for value in call))
    with deterministic():
        return select_implementation(name, call)(call)


def build_band_mask(row_count, band, biased):
    index = torch.arange(row_count)
    lower_index = torch.minimum(index[:, None], index)
    return (band[0] <= lower_index) & (lower_index < band[1]) & ((index[:, None] != index) | biased)


def resolve_sigmas(spec, x, y):
    scales = torch.tensor(spec.scales, dtype=torch.float64)
    estimates = (scales * reference.compute_mean_squared_distance(x.double(), y.double())[..., None]).sqrt()
    return estimates.where(torch.tensor(spec.relative), scales)


def compute_shifted_kernel(case, rows):
    """Return the joint kernel among `rows` minus the protocol's constant t, and the σs."""
    spec, layers = case.build_spec(), rows.double().split(case.widths, 1)
    layer_specs = [KernelSpec(*fields) for fields in zip(*(split_kinds(f, case.counts) for f in spec), strict=True)]
    sigmas = [resolve_sigmas(layer_spec, layer, layer) for layer_spec, layer in zip(layer_specs, layers, strict=True)]
    statistics = [reference.compute_pair_statistics(layer, layer, spec.kinds) for layer in layers]

    def evaluate_joint_kernel(values):
        return math.prod(map(reference.evaluate_kernel_sum, values, split_kinds(spec.kinds, case.counts), sigmas))

    shift = evaluate_joint_kernel([values.mean((0, 1), keepdim=True) for values in statistics])
    return evaluate_joint_kernel(statistics) - shift, torch.cat(sigmas)


@every_case
def test_kernel_product_matches_definition(device, case):
    (x, y), values, spec = case.make_rows(), torch.randn(case.y_row_count, case.column_count), case.build_spec()
    outputs = run_call("kernel_product", KernelProduct(x, y, values, *spec), device)
    sigmas = resolve_sigmas(spec, x, y)
    expected = reference.compute_kernel_sum(x.double(), y.double(), spec.kinds, sigmas) @ values.double()
    assert_all_within(outputs, [expected, sigmas], 1e-5)


@every_case
@pytest.mark.parametrize("biased", [True, False], ids=["biased", "unbiased-signs"])
def test_kernel_forms_match_definition(device, case, biased):
    x, y = case.make_rows()
    values = torch.randn(len(x) + len(y), case.column_count)
    values, center = (values - values.mean(0), 0.0) if biased else (values.T.contiguous().T.sign().half(), 0.3)
    (kernel, sigmas), centered = compute_shifted_kernel(case, torch.cat([x, y])), values.double() - center
    for band in case.list_bands():
        call = KernelForms(x, y, values, center, *case.build_spec(), case.widths, case.counts, biased, band, False)
        outputs = run_call("kernel_forms", call, device)
        expected = (kernel * build_band_mask(len(values), band, biased) @ centered * centered).sum(0)
        assert_within(outputs.sums, expected, SIGNED_SUM_BOUND, 1e-6, what=f"band {band}")
        assert_within(outputs.sigmas, sigmas, 1e-6)


@every_case
@pytest.mark.parametrize("biased", [True, False], ids=["biased", "unbiased"])
def test_cross_kernel_forms_match_definition(device, case, biased):
    rows = torch.cat(case.make_rows())
    values, (kernel, _) = torch.randn(len(rows), case.column_count), compute_shifted_kernel(case, rows)
    for band in case.list_bands()[::2]:
        call = KernelForms(
            rows, rows[:0], values, 0.0, *case.build_spec(), case.widths, case.counts, biased, band, True
        )
        expected = values.double().T @ (kernel * build_band_mask(len(rows), band, biased)) @ values.double()
        assert_within(
            run_call("kernel_forms", call, device).sums, expected, SIGNED_SUM_BOUND, 1e-6, what=f"band {band}"
        )


@every_case
def test_kernel_sum_backward_matches_definition(device, case):
    sides, kinds = case.make_rows(), case.kinds
    sigmas = torch.tensor([4.0, 6.0, 8.0] if len(kinds) == 3 else [1.0])
    for index, band in enumerate([(), *case.list_bands()]):
        biased = index % 2 == 1
        right = torch.randn(case.y_row_count + (case.x_row_count if band else 0), case.column_count)
        left = right * torch.randn(case.column_count) if band else torch.randn(case.x_row_count, case.column_count)
        x, y = leaves(sides, dtype=torch.float64)
        rows = (torch.cat([x, y]),) * 2 if band else (x, y)
        kernel = reference.compute_joint_kernel(*rows, kinds, sigmas.double(), case.widths, case.counts)
        terms = kernel * (left @ right.T) * (build_band_mask(len(right), band, biased) if band else 1)
        call = KernelSumBackward(*sides, left, right, kinds, sigmas, case.widths, case.counts, biased, band)
        actual, expected = run_call("kernel_sum_backward", call, device), torch.autograd.grad(terms.sum(), (x, y))
        assert_all_within(actual, expected, 1e-4, what=f"band {band}, side")


PAIRED_CASES = [
    pytest.param(["gaussian", "gaussian"], [1, 1], 11, True, id="gaussian"),
    pytest.param(["laplace", "cauchy", "imq"], [2, 1], 11, False, id="mixed"),
    *(
        pytest.param([kind, kind], [1, 1], row_count, biased, id=f"{kind}-{row_count}", marks=pytest.mark.extensive)
        for kind in ("gaussian", "energy", "polynomial")
        for row_count, biased in [(1, True), (130, False), (201, True)]
    ),
]


def compute_paired_kernels(x, y, kinds, sigmas, counts):
    sides = zip((x, y), split_kinds(kinds, counts), sigmas.double().split(counts), strict=True)
    return torch.stack([reference.compute_kernel_sum(rows, rows, *kernel) for rows, *kernel in sides])


@pytest.mark.parametrize(("kinds", "counts", "row_count", "biased"), PAIRED_CASES)
def test_paired_kernel_sums_match_definition(device, kinds, counts, row_count, biased):
    x, y = make_paired_samples(row_count, 7)
    spec = KernelSpec(kinds, [1.0] * len(kinds), [KERNEL_FORMULAS[kinds[0]].has_bandwidth] * len(kinds))
    outputs = run_call("paired_kernel_sums", PairedKernelSums(x, y, *spec, counts, biased), device)
    sigmas = torch.cat([resolve_sigmas(spec, x, x)[: counts[0]], resolve_sigmas(spec, y, y)[counts[0] :]])
    assert_within(outputs.sigmas, sigmas, 1e-6)
    assert torch.equal(outputs.shifts, outputs.shifts.float().double())
    kernels = compute_paired_kernels(x.double(), y.double(), kinds, sigmas, counts)
    rounding_error = 1e-6 * float(kernels.abs().mean()) * row_count
    first, second = (kernels - outputs.shifts.cpu()[:, None, None]) * build_band_mask(row_count, (0, row_count), biased)
    products = torch.stack([(first * second).sum(), first.square().sum(), second.square().sum()])
    assert_within(outputs.products, products, 1e-5, rounding_error**2)
    assert_within(outputs.row_sums, torch.stack([first.sum(1), second.sum(1)]), 1e-5, rounding_error)


@pytest.mark.parametrize(("kinds", "counts", "row_count", "biased"), PAIRED_CASES)
def test_paired_kernel_sums_backward_matches_definition(device, kinds, counts, row_count, biased):
    sides = make_paired_samples(row_count, 7)
    mixing, offsets, shifts = (torch.randn(shape).double() for shape in [(2, 2), (2, row_count), 2])
    sigmas = torch.full((len(kinds),), 3.0 if KERNEL_FORMULAS[kinds[0]].has_bandwidth else 1.0).double()
    x, y = leaves(sides, dtype=torch.float64)
    kernels = compute_paired_kernels(x, y, kinds, sigmas, counts)
    weights = torch.einsum("lk,kij->lij", mixing, kernels.detach() - shifts[:, None, None])
    weights = (weights - offsets[:, :, None] - offsets[:, None]) * build_band_mask(row_count, (0, row_count), biased)
    grad_x, grad_y = torch.autograd.grad((weights * kernels).sum(), (x, y))
    for needs_gradient, expected in [([True, True], [grad_x, grad_y]), ([False, True], [grad_x[:0], grad_y])]:
        call = PairedKernelSumsBackward(mixing, offsets, shifts, *sides, kinds, sigmas, counts, biased, needs_gradient)
        assert_all_within(run_call("paired_kernel_sums_backward", call, device), expected, 1e-4)

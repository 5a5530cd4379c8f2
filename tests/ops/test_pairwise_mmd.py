"""`pairwise_mmd`."""

import itertools

import pytest
import torch

import pdavi_fast as pf
from pdavi_fast import reference
from tests.support import (
    BANDWIDTH_KERNELS,
    KERNELS,
    assert_matches_reference,
    assert_second_derivatives_match,
    assert_within,
    evaluate,
    leaves,
    record_backend_calls,
)

extensive = pytest.mark.extensive
GROUPS = torch.tensor([0, 3, 1, 0, 3, 3, 0, 4, 4, 0, 3])  # group 1 has one row, and group 2 has none


def make_rows(groups=GROUPS):
    return torch.randn(len(groups), 5) + groups[:, None] % 5


@pytest.mark.parametrize("unbiased", [False, True])
def test_each_entry_is_the_mmd_of_two_groups(unbiased):
    x, options = make_rows(), {"kernel": "cauchy", "sigmas": [1.0, 3.0], "unbiased": unbiased}
    matrix = pf.pairwise_mmd(x, GROUPS, **options)
    assert matrix.shape == (5, 5)
    for first, second in itertools.combinations([0, 3, 4], 2):
        assert_within(matrix[first, second], pf.mmd(x[GROUPS.eq(first)], x[GROUPS.eq(second)], **options), 1e-5)


@pytest.mark.parametrize("kernel", [k if k == "polynomial" else pytest.param(k, marks=extensive) for k in KERNELS])
def test_unbiased_estimator_matches_reference(device, kernel):
    def call(f, x, groups):
        return f.pairwise_mmd(x, groups, kernel=kernel, unbiased=True)

    assert_matches_reference(call, [make_rows(), GROUPS], device)
    assert_second_derivatives_match(call, [make_rows(), GROUPS], device)


@extensive
@pytest.mark.parametrize("unbiased", [False, True])
def test_many_groups_give_a_symmetric_matrix_with_a_zero_diagonal(device, unbiased):
    groups = torch.randint(20, (150,))
    (matrix,), _ = assert_matches_reference(
        lambda f, *inputs: f.pairwise_mmd(*inputs, unbiased=unbiased), [make_rows(groups), groups], device
    )
    assert torch.equal(matrix, matrix.T)
    assert not matrix.diagonal().any()


@extensive
@pytest.mark.parametrize(("unbiased", "small_groups"), [(False, [2, 5]), (True, [1, 2, 5])])
def test_group_with_too_few_rows_gives_zero_and_no_gradient(device, unbiased, small_groups):
    (entries,), (gradient,) = evaluate(
        lambda *inputs: pf.pairwise_mmd(*inputs, group_count=6, unbiased=unbiased)[small_groups],
        leaves([make_rows(), GROUPS], device),
    )
    assert not entries.any()
    assert not gradient.any()


@extensive
@pytest.mark.parametrize("kernel", [*BANDWIDTH_KERNELS, "energy"])
def test_equal_groups_give_exactly_zero(device, kernel):
    rows = 10 * torch.randn(21, 6, device=device)
    groups = torch.arange(3, device=device).repeat_interleave(21)
    assert not pf.pairwise_mmd(torch.cat([rows, rows.flip(0), rows.roll(5, 0)]), groups, kernel=kernel).any()


@pytest.mark.parametrize("index", [-1, 5])
def test_index_out_of_range_raises_on_a_cpu_and_gives_nan_elsewhere(index, monkeypatch):
    groups = GROUPS.masked_fill(GROUPS == 1, index)
    with pytest.raises(IndexError, match=rf"groups has {index}, which is outside \[0, 5\)"):
        pf.pairwise_mmd(make_rows(), groups, group_count=5)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert pf.pairwise_mmd(make_rows(), groups, group_count=5).isnan().all()


def test_no_rows_give_an_empty_matrix():
    assert pf.pairwise_mmd(torch.ones(0, 3), GROUPS[:0]).shape == (0, 0)


def test_each_pass_makes_one_back_end_call():
    with record_backend_calls() as calls:
        evaluate(pf.pairwise_mmd, leaves([make_rows(), GROUPS.to(torch.uint8)]))
    assert [type(call).__name__ for call in calls] == ["KernelForms", "KernelSumBackward"]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_inferred_group_count_compiles(fullgraph):
    torch.compiler.reset()
    inputs = leaves([make_rows(), GROUPS])
    compiled = torch.compile(pf.pairwise_mmd, backend="aot_eager", fullgraph=fullgraph)
    for (actual,), (expected,) in zip(evaluate(compiled, inputs), evaluate(pf.pairwise_mmd, inputs), strict=True):
        assert_within(actual, expected, 1e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "energy"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_groups_balanced_over_distant_clusters_are_accurate_on_a_cpu(kernel, unbiased):
    """The kernel means are up to a million times their differences."""
    index = torch.arange(120)
    x, groups = torch.randn(120, 8) + 1000 * (index % 2)[:, None], index // 40
    expected = reference.pairwise_mmd(x.double(), groups, kernel=kernel, unbiased=unbiased)
    actual = pf.pairwise_mmd(x, groups, kernel=kernel, unbiased=unbiased)
    assert_within(actual, expected, 1e-5)

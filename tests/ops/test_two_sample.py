"""`mmd_test` and `median_distance`."""

import itertools
import math

import pytest
import torch

from pdavi_fast import median_distance, mmd_test, reference
from pdavi_fast.backends.torch import median
from tests.support import KERNELS, assert_within, short, two_samples


def make_generator(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("sides", [(2, 2), (50, 50), (30, 71), (100, 3)], ids=short)
def test_the_statistic_is_the_unbiased_mmd_around_the_median_distance(device, sides):
    x, y = two_samples(*sides, 6)
    statistic, p_value = mmd_test(x.to(device), y.to(device), permutations=19)
    assert_within(statistic, reference.mmd_test(x.double(), y.double(), permutations=0)[0], 1e-5)
    assert min(sides) < 30 or p_value == 1 / 20


@pytest.mark.parametrize("sides", [(3, 3), (2, 5), (5, 3)], ids=short)
@pytest.mark.parametrize("discrete", [False, True])
def test_p_value_is_the_fraction_of_all_splits_that_reach_the_statistic(sides, discrete):
    rows = torch.tensor([0, 0, 1, 0, 1, 1, 1, 2.0])[: sum(sides), None] if discrete else torch.randn(sum(sides), 2)
    statistics = []
    for chosen in itertools.combinations(range(len(rows)), sides[0]):
        rest = [row for row in range(len(rows)) if row not in chosen]
        statistics.append(reference.mmd(rows[list(chosen)].double(), rows[rest].double(), sigmas=[1.3], unbiased=True))
    exact = (torch.stack(statistics) >= statistics[0] - 1e-12).double().mean()
    assert_within(mmd_test(*rows.split(sides), permutations=20_000, sigmas=1.3).p_value, exact, absolute=0.012)


@pytest.mark.parametrize("sides", [(300, 300), (200, 437)], ids=short)
def test_splits_that_tie_are_hits_whatever_the_rounding(sides):
    # Rows of two kinds, in the proportion that gives the least statistic of any split.
    x, y = ((torch.arange(rows) < round(0.1 * rows)).float()[torch.randperm(rows), None] for rows in sides)
    assert mmd_test(x, y).p_value == 1


def test_equal_rows_give_p_value_one(device):
    rows = torch.full((9, 4), 3.0, device=device)
    assert [float(value) for value in mmd_test(rows, rows[:5], permutations=9)] == [0, 1]


def test_false_positive_rate_matches_the_level():
    p_values = torch.stack([mmd_test(*torch.randn(50, 4).split([20, 30]), permutations=99)[1] for _ in range(2000)])
    assert 0.03 <= (p_values <= 0.05).float().mean() <= 0.07


@pytest.mark.parametrize("kernel", ["laplace", "energy"])
def test_level_holds_for_columns_of_unequal_scales(kernel):
    scales = torch.tensor([1000.0, 1.0, 1e-3, 0.0])
    samples = (torch.randn(1000, 30, 4).exp() * scales).unbind()
    p_values = torch.stack([mmd_test(*rows.split([12, 18]), kernel=kernel, permutations=39)[1] for rows in samples])
    assert 0.03 <= (p_values <= 0.05).float().mean() <= 0.07


@pytest.mark.parametrize("kernel", KERNELS)
def test_default_p_value_is_that_of_the_larger_of_two_standardized_statistics(kernel):
    x, y = (side * torch.tensor([30.0, 1.0, 0.0]) for side in two_samples(6, 7, 3))
    statistic, p_value = mmd_test(x, y, kernel=kernel, permutations=20_000)
    expected = reference.mmd_test(x.double(), y.double(), kernel=kernel, permutations=5000)
    assert_within(statistic, expected[0], 1e-4)
    assert_within(p_value, expected[1], absolute=0.03)


def test_shift_is_detected_when_most_rows_are_near_duplicates(device):
    x, y = 1 + 1e-6 * torch.randn(2, 50, 4, device=device)
    x[38:], y[38:] = torch.randn(12, 4), torch.randn(12, 4) + 6
    assert mmd_test(x, y, permutations=99).p_value <= 0.02


@pytest.mark.parametrize("kernel", ["gaussian", "energy"])
def test_shift_is_detected_beside_a_large_column_and_a_constant_one(kernel):
    scales = torch.tensor([1e4, 0.0, 1.0, 1.0, 1.0])
    for _ in range(5):
        x, y = torch.randn(80, 5) * scales, torch.randn(80, 5) * scales + (scales == 1)
        assert mmd_test(x + 0.1, y + 0.1, kernel=kernel, permutations=199).p_value <= 0.01


def test_change_of_scale_is_detected_despite_an_outlier():
    for _ in range(5):
        x, y = torch.randn(300, 16), 1.3 * torch.randn(300, 16)
        x[7, 3] = 9999
        assert mmd_test(x, y, permutations=199).p_value <= 0.01


def test_small_shift_among_mostly_equal_rows_is_detected():
    x, y = torch.zeros(200, 2), torch.zeros(200, 2)
    y[:40] = 1e-6
    assert mmd_test(x, y, permutations=199).p_value <= 0.01


def test_generator_fixes_the_p_value_and_preserves_the_default_generator():
    x, y = torch.randn(2, 150, 3)
    before = torch.get_rng_state()
    first, again, other = (mmd_test(x, y, generator=make_generator(seed)) for seed in (1, 1, 2))
    assert first.p_value == again.p_value != other.p_value
    assert first.statistic == other.statistic
    assert torch.equal(torch.get_rng_state(), before)


def test_a_nan_gives_no_p_value():
    x, y = two_samples(200, 200, 3)
    x[5, 1] = math.nan
    assert mmd_test(x, y, permutations=9).p_value.isnan()


def test_the_median_of_an_even_count_is_between_the_middle_two():
    assert median_distance(torch.tensor([[0.0], [1.0], [3.0], [7.0]])) == 3.5


def make_clusters(rows):
    return torch.randn(rows, 3) + 1e3 * (torch.arange(rows) % 2)[:, None]


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: torch.randn(rows, 40) + 1e4,
        lambda rows: torch.randn(rows, 1),
        lambda rows: torch.randn(rows, 2).mul(3).exp(),
        lambda rows: torch.randint(3, (rows, 1)).float(),
        lambda rows: torch.zeros(rows, 2),
        make_clusters,
    ],
    ids=["wide", "narrow", "heavy tails", "ties", "equal", "two clusters"],
)
def test_past_the_exact_rows_the_median_is_within_one_percent(make, monkeypatch):
    rows = make(1200)
    exact = median_distance(rows)
    monkeypatch.setattr(median, "MAX_EXACT_ROWS", 1000)
    assert_within(median_distance(rows[:500], rows[500:]), exact, 0.01)
    rows[3, 0] = math.nan
    assert median_distance(rows).isnan()


X = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mmd_test(X, X[:1]), ValueError, "x has 3 and y has 1"),
        (lambda: mmd_test(X, X, permutations=0), ValueError, "permutations must be at least 1"),
        (lambda: mmd_test(X, X, permutations=1e3), TypeError, "permutations must be an integer"),
        (lambda: mmd_test(X, X, generator=0), TypeError, "generator must be a torch.Generator"),
        (lambda: median_distance(X[:1]), ValueError, "needs two rows, but x has 1"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()

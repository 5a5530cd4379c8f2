"""The results of examples/kernel_families.py, against SciPy, geomloss and torchmetrics in float64."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist, squareform

from tests.support import assert_within

EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "kernel_families.py"


@pytest.fixture(scope="module")
def results():
    return runpy.run_path(str(EXAMPLE_PATH))["main"]()


def compute_centered_gaussian_kernel(rows):
    squared_distances = squareform(pdist(rows.double(), "sqeuclidean"))
    kernel = np.exp(-squared_distances / (2 * squared_distances.mean()))
    return kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()


def test_energy_distance_matches_scipy(results):
    x, y = results.source.pixels.double(), results.target.pixels.double()
    expected = 2 * (cdist(x, y).mean() - pdist(x).sum() / len(x) ** 2 - pdist(y).sum() / len(y) ** 2)
    assert results.energy_distance == pytest.approx(expected, rel=1e-5)


def test_kid_matches_torchmetrics_kernel(results):
    poly_kernel = pytest.importorskip("torchmetrics.image.kid").poly_kernel  # its poly_mmd needs equal row counts
    x, y = results.source.pixels.double(), results.target.pixels.double()

    def compute_off_diagonal_mean(rows):
        kernel = poly_kernel(rows, rows)
        return (kernel.sum() - kernel.trace()) / (len(rows) * (len(rows) - 1))

    expected = compute_off_diagonal_mean(x) + compute_off_diagonal_mean(y) - 2 * poly_kernel(x, y).mean()
    assert results.kid == pytest.approx(expected.item(), rel=1e-5)


def test_class_distances_match_geomloss(results):
    samples_loss = pytest.importorskip("geomloss").SamplesLoss("energy", backend="tensorized")
    source_classes, target_classes = (
        [domain.pixels[domain.labels == digit].double() for digit in range(10)]
        for domain in (results.source, results.target)
    )
    expected = [[2 * samples_loss(x, y).item() for y in target_classes] for x in source_classes]
    assert_within(results.class_distances, expected, 1e-5)


def test_cka_matches_scipy(results):
    pixel_kernel = compute_centered_gaussian_kernel(results.target.pixels)
    for scores in results.networks.values():
        feature_kernel = compute_centered_gaussian_kernel(scores.target_features)
        norms = np.linalg.norm(pixel_kernel) * np.linalg.norm(feature_kernel)
        assert scores.cka == pytest.approx((pixel_kernel * feature_kernel).sum() / norms, rel=1e-5)


def test_training_with_the_mmd_term_lowers_it(results):
    baseline, adapted = results.networks["source only"], results.networks["Laplace MK-MMD"]
    assert adapted.mmd_term < baseline.mmd_term / 4
    assert min(adapted.accuracy, baseline.accuracy) > 70  # collapsed features would lower the term too

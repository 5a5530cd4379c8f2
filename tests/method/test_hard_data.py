"""Kinds of data on which a default can go wrong, through the estimator."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from pdavi_fast import PartialAdapter


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def blobs():
    """Five classes in 8 columns, three of them in the target. No two overlap."""
    random = np.random.default_rng(1)
    centers, labels, truth = 3 * random.normal(size=(5, 8)), np.arange(300) % 5, np.arange(120) % 3
    source, target = centers[labels] + random.normal(size=(300, 8)), centers[truth] + random.normal(size=(120, 8))
    return source, labels, target + 0.3, truth


@pytest.fixture(scope="module")
def digits():
    rows, labels = load_digits(return_X_y=True)
    return rows[::2], labels[::2], rows[1::2], labels[1::2]


def fit(source, labels, target, **options):
    return PartialAdapter(**{"steps": 100} | options).fit(source, labels, target)


def topics(random, shares, rows, shift=0.0):
    """Two overlapping classes, in rows that cluster by one of 12 topics and not by class."""
    centers = 0.8 * np.random.default_rng(1).normal(size=(12, 64))
    labels = random.choice(2, rows, p=shares)
    return centers[random.integers(12, size=rows)] + 0.32 * labels[:, None] + random.normal(
        size=(rows, 64)
    ) + shift, labels


@pytest.mark.parametrize("width", [31, 32, pytest.param(300, marks=pytest.mark.slow)])
def test_classes_that_differ_only_in_the_length_of_their_rows(random, width):
    labels, truth = np.arange(300) % 5, np.arange(120) % 3
    source, target = (10 + 3 * y[:, None] + random.normal(size=(len(y), width)) for y in (labels, truth))
    assert fit(source, labels, target).score(target, truth) == 1


@pytest.mark.parametrize("noise_columns", [pytest.param(24, marks=pytest.mark.slow), 60])
def test_faint_columns_beside_loud_noise(random, blobs, noise_columns):
    source, labels, target, truth = blobs
    source, target = (np.hstack([x / 100, random.normal(size=(len(x), noise_columns))]) for x in (source, target))
    assert fit(source, labels, target).score(target, truth) > 0.95


def test_mixed_units_beside_noise(random):
    rows, labels = load_wine(return_X_y=True)
    rows = np.hstack([rows, 50 * random.normal(size=(len(rows), 19))])
    assert fit(rows[::2], labels[::2], rows[1::2]).score(rows[1::2], labels[1::2]) > 0.9


def test_float64_far_from_zero(blobs):
    source, labels, target, truth = blobs
    assert fit(source + 1e7, labels, target + 1e7).score(target + 1e7, truth) == 1


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize("columns", [pytest.param(slice(None), marks=pytest.mark.slow), 2], ids=["row", "cell"])
def test_a_stray_row_harms_no_other_and_is_named(blobs, side, columns):
    source, labels, target, truth = blobs
    {"source": source, "target": target}[side][17, columns] = -9999
    model = fit(source, labels, target)
    assert model.score(np.delete(target, 17, 0), np.delete(truth, 17)) == 1
    (note,) = model.notes_
    assert side in note
    assert "row 18 " in note


@pytest.mark.parametrize("side", [pytest.param("source", marks=pytest.mark.slow), "target"])
def test_a_stray_is_found_among_few_rows(blobs, side):
    source, labels, target, truth = (part[:20] for part in blobs)
    {"source": source, "target": target}[side][17] = 1e30
    model = fit(source, labels, target)
    assert model.score(np.delete(target, 17, 0), np.delete(truth, 17)) == 1
    assert any("row 18 " in note for note in model.notes_)


@pytest.mark.parametrize("value", [-9999, pytest.param(9999, marks=pytest.mark.slow)])
def test_stray_rows_make_no_class_present(blobs, value):
    source, labels, target, _ = blobs
    target[:8] += value * np.eye(8)
    assert fit(source, labels, target).present_.tolist() == [True, True, True, False, False]


def test_a_source_that_never_varies_is_refused(random):
    with pytest.raises(ValueError, match="same features"):
        fit(np.zeros((42, 50)), np.arange(42) % 3, random.normal(size=(9, 50)))


def test_a_small_distant_class_is_no_stray(random, blobs):
    source, labels, _, _ = blobs
    source[:4], labels[:4] = 300 + random.normal(size=(4, 8)), 5
    model = fit(source, labels, None)
    assert not [note for note in model.notes_ if "far from" in note]
    assert model.score(source, labels) > 0.99


@pytest.mark.parametrize("width", [pytest.param(4, marks=pytest.mark.slow), 64])
@pytest.mark.parametrize("preset", ["default", pytest.param("source-only", marks=pytest.mark.slow)])
def test_an_imbalanced_source_is_level_with_logistic_regression(random, width, preset):
    labels = (random.random(3000) < 0.2).astype(int)
    rows = random.normal(size=(3000, width)) + 1.6 / width**0.5 * labels[:, None]
    (source, target), (labels, truth) = np.split(rows, [1000]), np.split(labels, [1000])
    model, peer = PartialAdapter(settings=preset).fit(source, labels, target), LogisticRegression().fit(source, labels)
    for source_only in (True, False):
        found = model.predict(target, source_only=source_only)
        assert np.mean(found == truth) > peer.score(target, truth) - 0.01
        assert recall_score(truth, found) > recall_score(truth, peer.predict(target)) - 0.08


def test_copies_of_source_rows_do_not_inflate_the_confidence(random):
    centers, labels = 0.2 * random.normal(size=(4, 100)), np.arange(800) % 4
    source, target = (centers[labels] + random.normal(size=(800, 100)) for _ in range(2))
    model = fit(source[:160].repeat(4, 0), labels[:160].repeat(4), target)
    assert model.verdict_.trusted
    assert model.predict_top(target)[1].mean() == pytest.approx(model.score(target, labels), abs=0.12)


def test_a_small_class_keeps_its_share_among_many_columns(random):
    labels = (np.arange(2400) % 4 == 0).astype(int)
    rows = random.normal(size=(2400, 1000)) + 0.12 * labels[:, None]
    found = fit(rows[:400], labels[:400], None, steps=2).predict(rows[400:])
    assert found.mean() == pytest.approx(0.25, abs=0.025)
    assert recall_score(labels[400:], found) > 0.82


@pytest.mark.parametrize("shares", [pytest.param((0.5, 0.5), marks=pytest.mark.slow), (0.1, 0.9)])
def test_topics_do_not_swallow_a_class(random, shares):
    (source, labels), (target, truth) = topics(random, (0.5, 0.5), 800), topics(random, shares, 800)
    model = fit(source, labels, target)
    before, after = (recall_score(truth, model.predict(target, source_only=x), average=None) for x in (True, False))
    assert (after > before - 0.08).all()
    assert model.present_.all()
    index, confidence = model.predict_top(target)
    assert confidence.mean() == pytest.approx(np.mean(index == truth), abs=0.05)


@pytest.mark.parametrize(
    ("shares", "shift"),
    [((0.5, 0.5), 0.12), ((0.15, 0.85), -0.05), pytest.param((0.85, 0.15), 0.05, marks=pytest.mark.slow)],
)
def test_two_classes_tell_a_shift_from_other_shares(random, shares, shift):
    def draw(shares, offset):
        labels = random.choice(2, 1500, p=shares)
        return random.normal(size=(1500, 64)) + 0.35 * labels[:, None] + offset, labels

    across = 0.8 * random.normal(size=64)
    (source, labels), (target, truth) = draw((0.5, 0.5), 0), draw(shares, shift + across - across.mean())
    found = fit(source, labels, target).predict(target)
    assert np.mean(found == truth) > 0.88  # the best threshold for equal shares scores 0.92
    assert recall_score(truth, found, average=None).min() > 0.78


def test_absent_classes_are_found_where_classes_overlap(random):
    centers, labels, truth = 0.3 * random.normal(size=(20, 64)), np.arange(2000) % 20, np.arange(2000) % 10
    source, target = (centers[y] + random.normal(size=(2000, 64)) for y in (labels, truth))
    model = fit(source, labels, target, steps=None)
    assert model.score(target, truth) > np.mean(model.predict(target, source_only=True) == truth) + 0.04
    assert model.present_[:10].all()
    assert model.class_weights_[10:].mean() < 0.5


def test_classes_that_no_line_separates():
    rows, labels = make_circles(1000, noise=0.08, factor=0.5, random_state=0)
    model = fit(rows[::2], labels[::2], rows[1::2], steps=None)
    assert model.score(rows[1::2], labels[1::2]) > 0.95
    assert model.predict_top(rows[1::2])[1].mean() > 0.8


def test_classes_of_many_patches_are_learned_with_or_without_a_target(random):
    rows = random.uniform(0, 3, size=(2000, 2))
    labels = rows.astype(int).sum(1) % 2
    assert fit(rows[::2], labels[::2], rows[1::2], steps=None).score(rows[1::2], labels[1::2]) > 0.85
    assert fit(rows[::2], labels[::2], None, steps=None).score(rows[1::2], labels[1::2]) > 0.75


def test_many_narrow_rows_among_the_source_are_adapted():
    rows, labels = load_breast_cancer(return_X_y=True)
    spread = rows / rows.std(0) - np.stack([(rows / rows.std(0))[labels == y].mean(0) for y in (0, 1)])[labels]
    high = spread.sum(1) > np.median(spread.sum(1))
    model = fit(rows[~high], labels[~high], rows[high])
    assert (
        model.score(rows[high], labels[high])
        > np.mean(model.predict(rows[high], source_only=True) == labels[high]) + 0.05
    )


def test_no_class_is_judged_absent_where_the_source_can_hardly_tell_them_apart(random):
    labels = np.arange(1800) % 6
    source, target = (random.normal(size=(1800, 3)) + 0.25 * labels[:, None] * [1, 0, 0] for _ in range(2))
    target[:, 0] += 0.6
    model = fit(source, labels, target)
    assert model.present_.all()
    assert np.median(model.predict_top(target)[1]) < 0.4


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("grades", marks=pytest.mark.slow),
        "threshold",
        pytest.param("largest score", marks=pytest.mark.slow),
    ],
)
def test_classes_that_are_cuts_of_one_cloud_come_to_no_harm(random, kind):
    rows = random.normal(size=(2000, 50))
    labels = {
        "grades": np.digitize(rows[:, 0], [-0.8, -0.25, 0.25, 0.8]),
        "threshold": (rows[:, 0] + rows[:, 1] > 0).astype(int),
        "largest score": (rows @ random.normal(size=(50, 4))).argmax(1),
    }[kind]
    model, peer = fit(rows[::2], labels[::2], rows[1::2], steps=None), LogisticRegression().fit(rows[::2], labels[::2])
    assert model.score(rows[1::2], labels[1::2]) > peer.score(rows[1::2], labels[1::2]) - 0.025


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_classes_under_a_loud_common_factor(seed):
    random, labels = np.random.default_rng(seed), np.arange(600) % 3
    rows = random.normal(size=(600, 64)) + 100 * random.normal(size=(600, 1)) + 6 * labels[:, None] * np.eye(64)[0]
    assert fit(rows[::2], labels[::2], rows[1::2], steps=None).score(rows[1::2], labels[1::2]) > 0.95


def test_a_target_of_one_class_out_of_two_is_not_taken_for_a_shift(random):
    labels, across = np.arange(1000) % 2, random.normal(size=64)
    source = random.normal(size=(1000, 64)) + 0.32 * labels[:, None]
    target = random.normal(size=(400, 64)) + 0.4 * (across - across.mean())
    model = fit(source, labels, target)
    assert np.mean(model.predict(target) == 0) > np.mean(model.predict(target, source_only=True) == 0) - 0.02


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_faded_margins_leave_the_threshold_of_two_classes_alone(seed):
    random = np.random.default_rng(seed)
    labels, truth, across = np.arange(1000) % 2, (np.arange(1000) % 10 > 0).astype(int), random.normal(size=64)
    source = random.normal(size=(1000, 64)) + 0.27 * (labels[:, None] - 0.5)
    target = random.normal(size=(1000, 64)) + 0.15 * (truth[:, None] - 0.5) + across - across.mean()
    model = fit(source, labels, target)
    assert model.score(target, truth) > np.mean(model.predict(target, source_only=True) == truth) - 0.03


def test_a_few_overlapping_columns_do_not_drift_toward_the_widest_one(random):
    def draw(spread):
        labels = random.integers(2, size=1500)
        rows = random.normal(size=(1500, 4)) + [1.2, 0, 0, 0] * labels[:, None]
        return rows + spread * random.normal(size=(1500, 1)) * [0.25, 1, 0, 0], labels

    (source, labels), (target, truth) = draw(0), draw(3)
    model = fit(source, labels, target, steps=None)
    assert model.score(target, truth) > np.mean(model.predict(target, source_only=True) == truth) - 0.02


@pytest.mark.parametrize(("kind", "logarithm"), [("counts", True), ("units", True), ("activations", False)])
def test_a_logarithm_is_taken_of_values_that_vary_by_factors(random, kind, logarithm):
    labels = np.arange(300) % 3
    rows = random.exponential(size=(300, 60)) + 4 * (np.arange(60) % 3 == labels[:, None])
    rows *= {"counts": random.lognormal(size=(300, 1)), "units": random.lognormal(0, 2, 60), "activations": 1}[kind]
    assert fit(rows, labels, None, steps=2).model_.feature_map.logarithm == logarithm


def test_strong_evidence_brings_an_absent_class_back(digits):
    source, labels, target, truth = digits
    model = fit(source, labels, target[truth < 5], steps=None)
    assert model.present_[:5].all()
    assert model.class_weights_[5:].mean() < 0.1
    assert model.score(target[truth < 5], truth[truth < 5]) > 0.97
    assert model.score(target[truth >= 5], truth[truth >= 5]) > 0.8


def test_an_absent_class_comes_back_in_a_target_that_has_moved(random):
    centers, labels = 0.6 * random.normal(size=(10, 64)), np.arange(1000) % 10
    source, target = (centers[labels] + random.normal(size=(1000, 64)) + x for x in (0, 1.2 * random.normal(size=64)))
    model = fit(source, labels, target[labels < 5], steps=None)
    assert model.score(target[labels < 5], labels[labels < 5]) > 0.97
    assert model.score(target[labels >= 5], labels[labels >= 5]) > 0.85


def test_all_classes_weighs_none_down(blobs):
    source, labels, target, truth = blobs
    model = fit(source, labels, target, all_classes=True)
    assert (model.class_weights_ == 1).all()
    assert model.score(target, truth) == 1


def test_rows_of_unknown_classes_get_less_confidence(digits):
    source, labels, target, truth = digits
    model = fit(source[labels < 6], labels[labels < 6], target)
    probabilities = model.predict_proba(target)
    assert roc_auc_score(truth < 6, probabilities.max(1)) > 0.85
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert np.array_equal(probabilities.argmax(1), model.model_.logits(torch.tensor(target)).argmax(1))


def test_a_target_of_other_classes_is_not_trusted(random):
    centers, labels = random.normal(size=(20, 64)), np.arange(400) % 10
    source, target = (centers[labels + first] + random.normal(size=(400, 64)) for first in (0, 10))
    model = fit(source, labels, target)
    assert not model.verdict_.trusted
    assert "other classes" in model.verdict_.reason
    assert np.median(model.predict_top(target)[1]) < 0.3


def test_other_classes_of_which_a_few_resemble_the_sources_are_not_trusted(random):
    (own, other), labels = random.normal(size=(2, 10, 200)), np.arange(600) % 10
    other[:3] = 0.36 * own[:3] + 0.9 * other[:3]
    source, target = (centers[labels] + 0.7 * random.normal(size=(600, 200)) for centers in (own, other))
    model = fit(source, labels, target)
    assert not model.verdict_.trusted
    assert np.median(model.predict_top(target)[1]) < 0.3


def test_an_offset_does_not_make_other_classes_pass_for_one_of_the_sources(random):
    centers, labels, others = 0.5 * random.normal(size=(30, 200)), np.arange(300) % 3, 3 + np.arange(540) % 27
    source, target = (centers[y] + 0.5 * random.normal(size=(len(y), 200)) for y in (labels, others))
    target += 0.25 * centers[0] + 0.5 * random.normal(size=200)
    model = fit(source, labels, target)
    assert "other classes" in model.verdict_.reason
    assert np.median(model.predict_top(target)[1]) < 0.45


def test_a_much_noisier_target_is_not_taken_for_other_classes(random):
    centers, labels = 0.6 * random.normal(size=(30, 256)), np.arange(600) % 30
    source, target = (centers[labels] + noise * random.normal(size=(600, 256)) for noise in (1, 2))
    model = fit(source, labels, target)
    assert model.score(target, labels) > 0.95
    assert model.predict_top(target)[1].mean() > 0.8


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_noise_gets_confidence_near_chance(random, digits, blobs, size):
    for source, labels, target, _ in (digits, blobs):
        noise = size * random.normal(size=target.shape)
        model = fit(source, labels, noise)
        assert not model.verdict_.trusted
        assert np.median(model.predict_top(noise)[1]) < 1 / len(model.classes_) + 0.15


@pytest.mark.parametrize(
    "unit", [0.01, pytest.param(1, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.slow)]
)
def test_a_target_that_a_pipeline_left_unscaled_is_named(blobs, unit):
    source, labels, target, truth = blobs
    pipeline = make_pipeline(StandardScaler(), PartialAdapter(steps=100))
    pipeline.fit(unit * source, labels, partialadapter__target_features=unit * target)
    assert not pipeline[-1].verdict_.trusted
    assert "different scales" in pipeline[-1].verdict_.reason
    assert pipeline.score(unit * target, truth) == 1


@pytest.mark.parametrize(
    "scaler",
    [
        StandardScaler,
        pytest.param(MinMaxScaler, marks=pytest.mark.slow),
        pytest.param(MaxAbsScaler, marks=pytest.mark.slow),
    ],
)
def test_an_unscaled_target_of_small_values_is_named(scaler):
    rows, labels = load_iris(return_X_y=True)
    assert "different scales" in fit(scaler().fit_transform(rows[::2]), labels[::2], rows[1::2]).verdict_.reason


def test_a_lowered_matmul_precision_changes_nothing_that_is_prepared(random):
    labels = np.arange(500) % 10
    rows = 100 * random.normal(size=(10, 64))[labels] + random.normal(size=(500, 64))
    expected = fit(rows, labels, rows[labels < 5])
    torch.set_float32_matmul_precision("medium")  # bfloat16 products, on a CPU that has them
    try:
        found = fit(rows, labels, rows[labels < 5])
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(found.model_.feature_map.projection, expected.model_.feature_map.projection)
    assert found.score(rows[labels < 5], labels[labels < 5]) == 1


def cell_counts(seed):
    """Log counts of 800 genes, at two depths. Of the eight types, some are close relatives and some are rare."""
    random = np.random.default_rng(seed)
    families = 0.7 * random.normal(size=(4, 800))[[0, 0, 0, 1, 1, 2, 3, 3]]
    types = families + 0.3 * random.normal(size=(8, 800)) + 1.2 * random.normal(size=800) - 2

    def draw(rows, depth):
        labels = np.r_[np.arange(8), random.choice(8, rows, p=np.array([34, 18, 7, 18, 3, 15, 3, 2]) / 100)]
        rates = np.exp(types[labels] + 0.4 * random.normal(size=800))
        counts = random.poisson(rates * depth * random.lognormal(0, 0.4, (len(labels), 1)))
        return np.log1p(1e3 * counts / counts.sum(1, keepdims=True)), labels

    return *draw(300, depth=0.5), *draw(200, depth=1.5)


@pytest.mark.slow
def test_a_few_wide_rows_among_the_source_come_to_no_harm():
    reasons, gains = [], []
    for source, labels, target, truth in map(cell_counts, range(6)):
        model = fit(source, labels, target)
        assert model.score(target, truth) > LogisticRegression(max_iter=300).fit(source, labels).score(target, truth)
        gains.append(model.score(target, truth) - np.mean(model.predict(target, source_only=True) == truth))
        reasons.append(model.verdict_.reason)
    assert np.mean(gains) > -0.01
    assert any("too few rows" in reason for reason in reasons)

"""The whole method, through its hooks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from pdavi_fast.method import PRESETS, Domains, Labeller, Labelling, Settings, anchors
from pdavi_fast.method.propagation.draining import drained_share
from tests.method.looping import accuracy, blobs, build, fit, streams


@pytest.fixture
def few_anchors(monkeypatch):
    """Makes small data take the path of large data."""
    monkeypatch.setattr(anchors, "ROW_BOUNDS", (60, 60))


def test_it_finds_the_targets_classes():
    source, labels, target, truth = blobs()
    model = fit(source, labels, target)
    assert accuracy(model, target, truth) == 1
    assert model.present.tolist() == [True] * 3 + [False] * 3
    assert model.verdict.trusted
    assert model.history.steps.tolist() == list(model.refresh_steps)


def test_a_labeller_of_ones_own_decides_what_is_learned():
    source, labels, target, truth = blobs(gap=1.0)
    wanted, weights = (truth + 1) % 3, torch.tensor([0.0, 0, 0, 1, 1, 1])

    class Fixed(Labeller):
        def forward(self, predictor, streams, anchors, class_weights):
            return Labelling(wanted, weights, wanted[anchors.target_rows], wanted[anchors.target_rows])

    model = fit(source, labels, target, labeller=Fixed())
    assert accuracy(model, target, wanted) > 0.95
    assert torch.equal(model.class_weights, weights)


def test_the_ramp_setting_is_accepted_with_a_warning():
    with pytest.warns(DeprecationWarning, match="ramp"):
        assert Settings(ramp=False) == Settings()


def test_a_rare_class_is_not_switched_off():
    source, labels, target, truth = blobs(target_counts=(200, 100, 50, 20, 5, 4))
    model = fit(source, labels, target)
    assert model.present.all()
    assert accuracy(model, target[truth >= 4], truth[truth >= 4]) == 1


def test_it_undoes_a_shift_that_misleads_the_source_only_model():
    source, labels, target, truth = blobs(10, (40,) * 6, width=64, gap=0.8, shift=3.0)
    model = fit(source, labels, target, steps=None)
    assert accuracy(model, target, truth, source_only=True) < 0.9
    assert accuracy(model, target, truth) > 0.98


def test_the_literal_weights_cannot_fall_below_one_over_e():
    source, labels, target, _ = blobs()
    weights = fit(source, labels, target, **vars(PRESETS["literal"]) | {"steps": 120}).class_weights
    assert weights.min() >= 1 / torch.e
    assert weights[:3].mean() > weights[3:].mean()


def test_source_only_training_never_depends_on_the_target():
    source, labels, target, _ = blobs()
    predictions = []
    for rows in (target, 5 * target.flip(1)):
        torch.manual_seed(0)
        model = fit(source, labels, rows, adapt=False)
        predictions.append(model.logits(target))
    assert torch.equal(*predictions)
    assert not model.verdict.trusted


@pytest.mark.parametrize("width", [pytest.param(8, marks=pytest.mark.slow), 64])
@pytest.mark.parametrize(
    "distort",
    [
        lambda x: x * 1e-20,
        lambda x: x * 1e20,
        lambda x: x - 1000,
        lambda x: torch.cat([x, 1e6 * torch.randn(len(x), 1)], 1),
        lambda x: torch.cat([x, x, torch.zeros_like(x), torch.full_like(x, 7)], 1),
        lambda x: x.half(),
    ],
    ids=["tiny", "huge", "offset", "one loud column", "repeated and constant columns", "float16"],
)
def test_units_do_not_matter(width, distort):
    source, labels, target, truth = blobs(width=width, gap=4)
    source, target = distort(source), distort(target)
    assert accuracy(fit(source, labels, target), target, truth) > 0.97


@pytest.mark.parametrize(
    "shape",
    [
        {"classes": 2, "target_counts": (1,), "source_rows": 1},
        {"classes": 2, "target_counts": (20, 20), "width": 1, "gap": 30},
        {"source_rows": 1},
        {"width": 600, "source_rows": 2, "target_counts": (3, 2)},
        {"classes": 300, "source_rows": 3, "width": 64},
    ],
    ids=str,
)
def test_extreme_shapes(shape):
    source, labels, target, truth = blobs(**{"gap": 5} | shape)
    assert accuracy(fit(source, labels, target, steps=40), target, truth) > 0.95


@pytest.mark.parametrize("width", [4, 400])
def test_identical_rows_give_finite_results(width):
    rows = torch.ones(12, width)
    model = fit(rows, torch.arange(12) % 3, rows, steps=20)
    assert model.logits(rows).isfinite().all()
    assert model.class_weights.isfinite().all()


@pytest.mark.parametrize("refine", [True, False])
def test_a_class_with_no_source_rows_is_never_chosen(refine):
    source, labels, target, _ = blobs()
    model = fit(source[labels != 1], labels[labels != 1], target, refine=refine)
    assert model.class_weights[1] == 0
    assert (model.pseudo_labels != 1).all()
    assert (model.logits(target).argmax(1) != 1).all()


@pytest.mark.usefixtures("few_anchors")
def test_rows_beyond_the_anchors_are_labelled_too():
    source, labels, target, truth = blobs(target_counts=(200, 200, 200))
    pseudo_labels = fit(source, labels, target).pseudo_labels
    labelled = pseudo_labels >= 0
    assert labelled.sum() > 300
    assert torch.equal(pseudo_labels[labelled], truth[labelled])


@pytest.mark.usefixtures("few_anchors")
def test_classes_that_the_anchors_miss_are_not_switched_off():
    source, labels, target, truth = blobs(classes=60, target_counts=(20,) * 50, width=64)
    model = fit(source, labels, target)
    assert model.present[:50].all()
    assert accuracy(model, target, truth) > 0.99


@pytest.mark.usefixtures("few_anchors")
def test_the_anchors_miss_no_rare_source_class():
    labels = torch.cat([torch.zeros(5000, dtype=torch.int64), torch.arange(1, 8)])
    rows = torch.randn(len(labels), 4)
    model = build(rows, labels, rows)
    model.anchors.draw(streams(rows, labels, rows))
    assert labels[model.anchors.source_rows].bincount().tolist() == [53] + [1] * 7


@pytest.mark.usefixtures("few_anchors")
@pytest.mark.parametrize("refine", [True, False])
def test_a_refresh_over_shards_equals_one_over_all_rows(refine):
    source, labels, target, _ = blobs(gap=0.7)
    whole = fit(source, labels, target, refine=refine)
    shards, step = [copy.deepcopy(whole) for _ in range(3)], whole.refresh_steps[-1]
    domains = streams(whole.transform(source), labels, whole.transform(target), chunk=70)
    barrier, posted = threading.Barrier(3, timeout=60), [None] * 3

    def refresh(rank):
        def all_reduce(tensor):
            posted[rank] = tensor
            barrier.wait()
            total = sum(posted)
            barrier.wait()
            return total

        shards[rank].before_step(step, Domains(domains.source[rank::3], domains.target[rank::3], all_reduce))

    with ThreadPoolExecutor(3) as pool:  # the last one gets no target rows
        list(pool.map(refresh, range(3)))
    whole.before_step(step, domains)
    for shard in shards:
        assert_close(shard.state_dict(), whole.state_dict(), equal_nan=True)


def test_the_state_dict_is_the_whole_model():
    source, labels, target, _ = blobs(width=300)
    model, loaded = fit(source, labels, target), build(source, labels, target)
    loaded.load_state_dict(model.state_dict())
    for source_only in (False, True):
        assert torch.equal(*(one.logits(target, source_only=source_only) for one in (model, loaded)))
    assert loaded.verdict == model.verdict
    assert_close(loaded.history, model.history)


def test_unsure_rows_are_labelled_too_but_not_counted_as_confident():
    model = fit(*blobs(gap=0.5)[:3])
    assert (model.pseudo_labels >= 0).all()
    assert 0.3 < model.history.confident_share[0] < 0.98


def test_a_ruined_run_falls_back_on_the_source_only_model():
    source, labels, target, truth = blobs(gap=4)
    model = build(source, labels, target)
    model.prepare(streams(source, labels, target))
    domains = streams(model.transform(source), labels, model.transform(target))
    model.after_step(model.warmup - 1)
    model.before_step(model.warmup, domains)
    model.objective.predictor.classifier.weight.data.neg_()
    model.finish(domains)
    assert not model.verdict.trusted
    assert "source-only" in model.verdict.reason
    assert accuracy(model, target, truth) == 1


@pytest.mark.parametrize("among_source", [True, False])
def test_a_present_class_may_be_drained_only_where_the_source_is_far(among_source):
    source, labels, target, truth = blobs(3, (100, 100, 100), source_rows=100, shift=0)
    model = build(source, labels, target)
    model.prepare(streams(source, labels, target))
    rows, predictor = model.transform(target), model.objective.predictor
    domains = streams(model.transform(source), labels, rows)
    model.after_step(model.warmup - 1)
    model.before_step(model.warmup, domains)
    assert model.labeller.among_source
    model.labeller.among_source.fill_(among_source)
    with torch.no_grad():  # half of class 1 goes to the others, and the pseudo-labels agree
        logits = predictor(rows[truth == 1])
        predictor.classifier.bias[1] -= (logits[:, 1] - logits[:, [0, 2]].amax(1)).quantile(0.5)
        model.selector.latest_labels.copy_(predictor(rows).argmax(1))
    model.class_weights[1] = 0.2  # draining lowers a class's weight too
    model.finish(domains)
    assert model.verdict.trusted != among_source
    assert ("took 50% of the rows" in model.verdict.reason) == among_source
    assert (accuracy(model, target, truth) == 1) == among_source


@pytest.mark.parametrize(
    ("sizes", "moved", "share"),
    [
        ((100, 0), (30, 0), 0.3),
        ((100, 0), (15, 0), 0),  # a small share
        ((10, 0), (5, 0), 0),  # too few to tell from chance
        ((0, 100), (0, 100), 0),  # the absent class
        ((100, 50), (30, 50), 0),  # less than the absent class gave back
    ],
)
def test_drained_share(sizes, moved, share):
    before = torch.tensor([0, 1]).repeat_interleave(torch.tensor(sizes))
    after = before.clone()
    after[: moved[0]] = after[sizes[0] : sizes[0] + moved[1]] = 2
    assert drained_share(before, after, present=torch.tensor([True, False, True])) == pytest.approx(share)


def test_adaptation_that_overturns_most_labels_is_not_trusted():
    source, labels, target, truth = blobs()
    model = fit(source, labels, target)
    model.selector.first_labels.copy_(truth.where(truth == 0, 5))
    model.selector.review(model.transform(target))
    assert not model.verdict.trusted
    assert "kept only 33%" in model.verdict.reason
    assert torch.equal(model.logits(target), model.logits(target, source_only=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 2.5),
        ("batch_size", 1),
        ("learning_rate", 0),
        ("learning_rate", float("nan")),
        ("mmd_weight", -1),
        ("temperature", 0),
        ("input_noise", float("inf")),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        Settings(**{name: value})

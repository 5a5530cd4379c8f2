"""The loop, and that each setting reaches it."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from pdavi_fast import PartialAdapter, Settings
from pdavi_fast.data.digits import mnist_digits, uci_digits
from pdavi_fast.train import feeds
from pdavi_fast.train.callbacks import Callback
from pdavi_fast.train.training import Training
from tests.train.samples import shifted

TASK = shifted(noise=2.0)
BASE = Settings(steps=20, select=False)
UNSEEN = (
    "select",
    "method_weight",
    "exemplars",
    "neighbours",
)  # the digits below need near rows; these blobs do not
CHANGES = {
    "adapt": False,
    "method": "mcc",
    "steps": 21,
    "batch_size": 32,
    "learning_rate": 1e-3,
    "weight_decay": 1.0,
    "latent_size": 32,
    "input_noise": 0.5,
    "adversarial_weight": 10.0,
    "variational_weight": 2.0,
    "entropy_weight": 1.0,
    "pseudo_label_weight": 2.0,
    "mmd_weight": 1.0,
    "temperature": 1.0,
    "whiten": False,
    "refine": False,
    "offset": False,
    "target_metric": False,
    "presence_prior": False,
    "all_classes": True,
    "absent_weight": 0.8,
}


def fit(settings=BASE, callbacks=()):
    adapter = PartialAdapter(settings=settings)
    return adapter.fit_embedded(adapter.embed_task(*TASK[:3]), callbacks)


@pytest.fixture(scope="module")
def base():
    return fit()


@pytest.mark.parametrize("name", [f.name for f in fields(Settings) if f.name not in UNSEEN])
def test_a_setting_changes_the_trained_weights(base, name):
    changed = fit(replace(BASE, **{name: CHANGES[name]}))
    assert np.abs(changed.predict_proba(TASK.target) - base.predict_proba(TASK.target)).max() > 1e-4


@pytest.mark.parametrize("off", [{"exemplars": False}, pytest.param({"neighbours": 0}, marks=pytest.mark.slow)])
def test_near_rows_change_what_is_learned_where_classes_have_shapes(off):
    (source, labels), (target, _) = uci_digits(), mnist_digits()
    one, other = PartialAdapter(settings=BASE), PartialAdapter(settings=replace(BASE, **off))
    found = [model.fit(source, labels, target[::20]).predict_proba(target[::20]) for model in (one, other)]
    assert np.abs(found[0] - found[1]).max() > 1e-4


def test_adaptation_leaves_the_source_only_model_alone(base):
    def source_only(model):
        return model.predict_proba(TASK.target, source_only=True)

    assert np.mean(base.predict(TASK.source, source_only=True) == TASK.labels) > 0.8
    assert np.array_equal(source_only(fit(replace(BASE, pseudo_label_weight=2.0))), source_only(base))


def test_the_warm_up_counts_where_it_outgrows_the_linear_rule_and_nowhere_else():
    rows = np.random.default_rng(0).normal(size=(600, 2))
    for labels, is_linear in ((rows[:, 0] > 0, True), (rows.prod(1) > 0, False)):
        slow, fast = (PartialAdapter(settings=Settings(adapt=False, learning_rate=rate)) for rate in (1e-5, 2e-3))
        assert fast.fit(rows, labels).score(rows, labels) > 0.85
        assert np.array_equal(slow.fit(rows, labels).predict(rows), fast.predict(rows)) == is_linear


def test_selection_can_be_switched_off(base):
    assert base.verdict_.reason.startswith("No selection")
    assert not fit(replace(BASE, select=True)).verdict_.reason.startswith("No selection")


def test_the_total_is_the_weighted_sum_of_the_curves():
    weights = {"classification": 1, "reconstruction": 0.5, "alignment": 0.5, "adversarial": 0.3, "mmd": 2}
    curves = fit(replace(BASE, variational_weight=0.5, adversarial_weight=0.3, mmd_weight=2.0)).loss_curves_
    assert list(curves) == ["total", *weights]
    assert [int(np.isnan(curves[name]).sum()) for name in weights] == [0, 0, 0, 4, 4]
    total = sum(weight * np.nan_to_num(curves[name]) for name, weight in weights.items())
    np.testing.assert_allclose(curves["total"], total, rtol=1e-5)


def test_each_step_has_its_learning_rate_its_own_gradient_and_its_own_batch(monkeypatch):
    step, batch, rates, batches = Training.step, feeds.FeatureFeed.batch, [], []

    def watched(training, phase, inputs):
        rates.append(float(training.optimizer.param_groups[0]["lr"]))
        for parameter in training.parameters.values():
            parameter.grad = torch.full_like(parameter, torch.nan)
        return step(training, phase, inputs)

    monkeypatch.setattr(Training, "step", watched)
    monkeypatch.setattr(feeds.FeatureFeed, "batch", lambda *arguments: batches.append(batch(*arguments)) or batches[-1])
    fit()
    warm_up, adaptation = (0.5 + 0.5 * np.cos(np.pi * np.arange(steps) / steps) for steps in (4, 16))
    np.testing.assert_allclose(rates, 2e-3 * np.concatenate([0.03 * warm_up, adaptation]), rtol=1e-6)
    assert len({tuple(one.labels.tolist()) for one in batches}) == 20
    assert len(torch.cat([one.target_rows for one in batches[4:]]).unique()) > 0.9 * len(TASK.target)


def test_callbacks_see_every_step_once_with_its_loss():
    seen = []

    class Collect(Callback):
        def on_check(self, training, steps):
            seen.extend(float(training.loss_curves["total"][step]) for step in steps)

    assert fit(replace(BASE, steps=45), [Collect()]).loss_curves_["total"].tolist() == seen


def test_rows_that_are_not_kept_in_memory_train_as_well(monkeypatch):
    monkeypatch.setattr(feeds, "RESIDENT_BYTES", 0)
    task = shifted()
    assert PartialAdapter(steps=200).fit(*task[:3]).score(*task[2:]) > 0.97

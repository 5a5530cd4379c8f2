"""Terms that a caller adds."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

from pdavi_fast import InputError, PartialAdapter, Settings
from tests.train.samples import assert_same_fit, blobs, fit_in_two_parts
from tests.train.terms import Dann, size

TASK = blobs()


def fit(terms, **options):
    return PartialAdapter(terms=terms, **{"steps": 30} | options).fit(*TASK[:3])


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def forward(self, step):
        return (self.value - 1) ** 2


def test_what_a_step_holds():
    steps = []
    model = fit({"look": lambda step: steps.append(step) or 0 * size(step)}, settings=Settings(batch_size=8))
    step = steps[-1]
    assert (steps[0].progress, step.progress) == (0, 1)
    assert step.source_latent.shape == step.target_latent.shape == (8, 64)
    assert step.source_logits.shape == step.target_logits.shape == (8, 6)
    assert torch.equal(step.source_logits.argmax(1), step.source_labels)
    confident = step.pseudo_labels >= 0
    assert confident.any()
    assert torch.equal(step.target_logits.argmax(1)[confident], step.pseudo_labels[confident])
    assert np.array_equal(step.class_weights.cpu(), model.class_weights_)


def test_a_term_joins_the_total_after_the_warm_up_and_sees_the_progress():
    plain, curves = fit(None).loss_curves_, fit({"progress": lambda step: step.progress * 1}).loss_curves_
    np.testing.assert_allclose(curves["progress"], [np.nan] * 6 + list(np.linspace(0, 1, 24)), atol=1e-6)
    np.testing.assert_allclose(curves["total"], plain["total"] + np.nan_to_num(curves["progress"]), atol=1e-5)


def test_a_terms_gradient_reaches_the_networks():
    options = {"settings": Settings(select=False), "steps": 100}
    plain, shrunk = (
        fit(terms, **options).embed(TASK.target) for terms in (None, {"size": lambda step: 10 * size(step)})
    )
    assert np.square(shrunk).mean() < 0.5 * np.square(plain).mean()


def test_a_copy_of_a_module_is_trained_and_the_saved_model_does_without_it(tmp_path):
    term = Learned()
    model = clone(PartialAdapter(terms={"own": term}, steps=100)).set_params(terms={"own": term}).fit(*TASK[:3])
    assert term.value == 0
    assert model.terms_["own"].value > 0.05
    model.save(tmp_path)
    assert np.array_equal(PartialAdapter.load(tmp_path).predict_proba(TASK.target), model.predict_proba(TASK.target))


def test_a_term_is_checkpointed(tmp_path):
    terms = {"own": Learned(), "dann": Dann()}
    resumed, unbroken = fit_in_two_parts(PartialAdapter(terms=terms, steps=30), TASK, tmp_path, 15), fit(terms)
    assert_same_fit(resumed, unbroken)
    assert resumed.terms_["own"].value == unbroken.terms_["own"].value


def test_a_checkpoint_of_other_terms_is_refused(tmp_path):
    model = fit_in_two_parts(PartialAdapter(terms={"own": Learned()}, steps=10), TASK, tmp_path, 1)
    with pytest.raises(InputError, match=r"differ in 'objective.added.0.value'"):
        fit_in_two_parts(model.set_params(terms={"own": size}), TASK, tmp_path, 1)


def test_a_large_term_is_no_divergence():
    assert np.nanmin(fit({"large": lambda step: 1e6 + size(step)}).loss_curves_["large"]) >= 1e6


def test_a_built_in_name_is_free_where_that_term_is_off():
    assert np.nanmax(fit({"mmd": lambda step: step.progress * 7}).loss_curves_["mmd"]) == 7


def test_a_source_only_fit_says_that_it_leaves_terms_out(caplog):
    assert "size" not in fit({"size": size}, settings="source-only").loss_curves_
    assert "without them" in caplog.text


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([size], "must map names"),
        ({"own": 3}, "must map names"),
        ({"total": size}, "'total' is the name of a built-in"),
        ({"adversarial": size}, "'adversarial' is the name of a built-in"),
        ({"own": lambda step: step.target_logits.sum(1)}, r"'own' must return .* not shape \(64,\)"),
        ({"own": lambda step: 1.0}, "'own' must return .* not float"),
        ({"own": lambda step: size(step) / 0}, "training diverged"),
    ],
)
def test_a_bad_term_is_named(terms, message):
    with pytest.raises(InputError, match=message):
        fit(terms)


class ScaledUnderAutocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, 1))

    def forward(self, step):
        with torch.autocast("cpu", torch.bfloat16):
            return (nn.functional.linear(torch.ones(1, 1), self.weight).float() - 1).square().sum()


def test_term_with_its_own_autocast_sees_updated_weights():
    losses = fit({"own": ScaledUnderAutocast()}, device="cpu").loss_curves_["own"]
    assert losses[-1] < np.nanmax(losses)

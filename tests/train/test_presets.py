"""The published methods, as presets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pdavi_fast import PartialAdapter, Settings
from pdavi_fast.method import PRESETS, DiagonalGaussian, Step
from pdavi_fast.method.published import TERMS
from pdavi_fast.method.settings import PUBLISHED_METHODS
from tests.train.samples import PRESENT, assert_same_fit, blobs, fit_in_two_parts, shifted
from tests.train.simulated_gpu import simulated_gpu

TASK = shifted()
ROWS, LATENT, CLASSES, PROGRESS = 12, 5, 3, 0.2
RAMP = 2 / (1 + np.exp(-10 * PROGRESS)) - 1
ALPHAS = (0.125, 0.25, 0.5, 1, 2)

every_method = pytest.mark.parametrize("name", PUBLISHED_METHODS)


def adapter(name, steps=20, bfloat16=False, **changes):
    return PartialAdapter(0, replace(PRESETS[name], **changes), steps=steps, device="cpu", bfloat16=bfloat16)


@every_method
def test_a_preset_is_source_cross_entropy_plus_its_own_term(name):
    model = adapter(name, method_weight=0.5).fit(*TASK[:3])
    curves = model.loss_curves_
    assert set(curves) == {"total", "classification", name}
    np.testing.assert_allclose(curves["total"], curves["classification"] + np.nan_to_num(curves[name]) / 2, atol=1e-5)
    assert model.history_.confident_share.max() == 0
    assert model.verdict_.step == model.steps_
    assert name == "pada" or (model.class_weights_ == 1).all()


@every_method
def test_a_term_moves_the_networks(name, monkeypatch):
    trained = adapter(name).fit(*TASK[:3]).embed(TASK.target)
    forward = TERMS[name].forward  # the same draws, but no gradient
    monkeypatch.setattr(TERMS[name], "forward", lambda term, step: forward(term, step).detach())
    assert np.abs(adapter(name).fit(*TASK[:3]).embed(TASK.target) - trained).max() > 0.01


def test_pada_weighs_the_targets_classes():
    assert adapter("pada").fit(*blobs()[:3]).present_.tolist() == [True] * PRESENT + [False] * 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            pytest.param(name, {}, marks=() if name in ("dann", "pada") else pytest.mark.slow)
            for name in PUBLISHED_METHODS
        ),
        pytest.param("cdan", {"latent_size": 700}, id="randomised"),
    ],
)
def test_a_preset_is_replayed_and_resumed_and_its_model_loads(tmp_path, name, options):
    with simulated_gpu() as gpu:
        resumed = fit_in_two_parts(adapter(name, **options), TASK, tmp_path / "checkpoints", 10)
        assert gpu.replays == 20
        assert_same_fit(resumed, adapter(name, **options).fit(*TASK[:3]))
    eager = adapter(name, **options).fit(*TASK[:3])  # while it is recorded, LMMD normalises in plain torch
    np.testing.assert_allclose(resumed.loss_curves_["total"], eager.loss_curves_["total"], rtol=1e-5)
    resumed.save(tmp_path)
    assert np.array_equal(PartialAdapter.load(tmp_path).predict_proba(TASK.target), resumed.predict_proba(TASK.target))


@every_method
def test_bfloat16_and_the_smallest_batch_train(name):
    assert np.isfinite(adapter(name, steps=5, bfloat16=True, batch_size=2).fit(*TASK[:3]).loss_curves_[name][1:]).all()


def test_an_unknown_method_lists_the_known():
    with pytest.raises(ValueError, match="iwan, got 'DANN'"):
        Settings(method="DANN")
    with pytest.raises(ValueError, match="'iwan'"):
        PartialAdapter(settings="DANN").fit(*TASK[:3])


# Each paper's loss in plain torch, from the joined latent rows z and logits y.
def gram(z):
    distances = (z[:, None] - z).square().sum(2)
    return sum((-distances / (2 * alpha * distances.mean().detach())).exp() for alpha in ALPHAS)


def unbiased(kernel):
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(ROWS)
    pairs = torch.where(signs[:, None] == signs, 1 / (ROWS * (ROWS - 1)), -1 / ROWS**2).fill_diagonal_(0)
    return (kernel * pairs).sum() + 2 / (ROWS - 1)


def lmmd(z, y, labels):
    source, target = F.one_hot(labels).float(), y[ROWS:].softmax(1).detach()
    weights = torch.cat([source / source.sum(0), -target / target.sum(0)])
    return (weights * (gram(z) @ weights)).sum(0).mean()


def reversal(z):
    return (1 + RAMP) * z.detach() - RAMP * z


def domain_loss(discriminator, rows, source_weights=1, target_weights=1):
    source, target = discriminator(rows)[:, 0].split(ROWS)
    return -((source_weights * source.log()).mean() + (target_weights * (1 - target).log()).mean()) / 2


def mcc(y):
    p = (y[ROWS:] / 2.5).softmax(1)
    confusion = (p * (1 + (p * p.log()).sum(1, keepdim=True).exp()).detach()).T @ p
    return 1 - (confusion / confusion.sum(1)).trace() / CLASSES


def iwan(term, z, y):
    first, p = term.weighing.domain_discriminator, y[ROWS:].softmax(1)
    weights = 1 - first(z[:ROWS])[:, 0].detach()
    second = domain_loss(term.adversarial.domain_discriminator, reversal(z), weights / weights.mean())
    return 4.5 * domain_loss(first, z.detach()) + 3 * second - 0.1 * (p * p.log()).sum(1).mean()


def as_published(name, term, step):
    z, y, weights = step.latent, step.logits, step.source_weights
    (source, target), p = z.split(ROWS), y.softmax(1)
    return {
        "dan": lambda: unbiased(gram(z)),
        "jan": lambda: RAMP * unbiased(gram(z) * (-(p[:, None] - p).square().sum(2) / (2 * 0.92**2)).exp()),
        "lmmd": lambda: 0.5 * RAMP * lmmd(z, y, step.source_labels),
        "coral": lambda: F.mse_loss(source.mean(0), target.mean(0)) + F.mse_loss(source.T.cov(), target.T.cov()),
        "dann": lambda: domain_loss(term.loss.domain_discriminator, reversal(z)),
        "cdan": lambda: domain_loss(
            term.loss.domain_discriminator, (p.detach()[:, :, None] * reversal(z)[:, None]).flatten(1)
        ),
        "mcc": lambda: mcc(y),
        "pada": lambda: domain_loss(term.loss.domain_discriminator, reversal(z), weights, weights.mean()),
        "iwan": lambda: iwan(term, z, y),
    }[name]()


@every_method
def test_a_term_has_its_papers_value_and_gradients(name):
    torch.manual_seed(0)
    term, labels = TERMS[name](LATENT, CLASSES).eval(), torch.arange(ROWS) % CLASSES
    z = torch.randn(2 * ROWS, LATENT, requires_grad=True)
    y = (torch.randn(2 * ROWS, CLASSES) + F.one_hot(labels).repeat(2, 1)).requires_grad_()
    weights = torch.rand(CLASSES) if name == "pada" else torch.ones(CLASSES)
    step = Step(
        rows=z,
        posterior=DiagonalGaussian(z, z),
        latent=z,
        logits=y,
        source_labels=labels,
        source_weights=weights[labels],
        pseudo_labels=torch.full((ROWS,), -100),
        class_weights=weights,
        progress=torch.tensor(PROGRESS),
    )
    found, expected = (
        (value, torch.autograd.grad(value, [z, y, *term.parameters()], materialize_grads=True))
        for value in (term(step), as_published(name, term, step))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)

"""Each equation against a direct float64 transcription of the paper, one row and one class at a time."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from pdavi_fast import CenterSimilarity
from pdavi_fast.method import (
    UNLABELLED,
    ClassPrior,
    DiagonalGaussian,
    GaussianEncoder,
    Objective,
    Settings,
    adversarial_loss,
    alignment_loss,
    class_centers,
    class_weights,
    classification_loss,
    confidence_threshold,
    label_target,
    reconstruction_loss,
    source_temperature,
)
from pdavi_fast.ops import mmd

N, M, CLASSES, LATENT, WIDTH = 9, 7, 4, 5, 6
LABELS = torch.arange(N) % CLASSES
PSEUDO = torch.tensor([2, UNLABELLED, 0, 3, UNLABELLED, 3, 1])
W = torch.tensor([1.0, 0.3, 0.0, 0.8], dtype=torch.float64)


def rows(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def softmax(x):
    return x.exp() / x.exp().sum()


def assert_same_with_gradients(ours, papers, *inputs):
    assert_close(ours, papers)
    gradients = [torch.autograd.grad(value, inputs, retain_graph=True) for value in (ours, papers)]
    assert_close(*gradients)


def paper_adversarial(domain_logits):
    dis = [softmax(row)[1] for row in domain_logits]
    return -mean(W[y] * d.log() for d, y in zip(dis[:N], LABELS, strict=True)) - mean((1 - d).log() for d in dis[N:])


def paper_class(logits):
    source = mean(-W[y] * softmax(row)[y].log() for row, y in zip(logits[:N], LABELS, strict=True))
    return source + mean(-softmax(row)[y].log() for row, y in zip(logits[N:], PSEUDO, strict=True) if y >= 0)


def paper_entropy(logits):
    return -mean(sum(p * p.log() for p in softmax(row)) for row in logits[N:])


def paper_reconstruction(decoded, x):
    error = [(a - b).square().sum().sqrt() for a, b in zip(decoded, x, strict=True)]
    return mean(W[y] * e for e, y in zip(error[:N], LABELS, strict=True)) + mean(error[N:])


def paper_divergence(posterior, row, prior, y):
    q = Normal(posterior.mean[row], posterior.log_variance[row].exp().sqrt())
    return kl_divergence(q, Normal(prior.mean[y], prior.log_variance[y].exp().sqrt())).sum()


def paper_alignment(logits, posterior, prior):
    used = [*range(N), *(N + j for j in range(M) if PSEUDO[j] >= 0)]
    return mean(
        sum(softmax(logits[i])[y] * paper_divergence(posterior, i, prior, y) for y in range(CLASSES)) for i in used
    )


def paper_similarity(z, centers):
    def two_divergences_in_bits(p, q):
        return (p * (2 * p / (p + q)).log2()).sum() + (q * (2 * q / (p + q)).log2()).sum()

    return torch.stack([(2 - two_divergences_in_bits(softmax(z), softmax(center))) / 2 for center in centers])


@pytest.fixture
def prior():
    prior = ClassPrior(CLASSES, LATENT).double()
    torch.nn.init.normal_(prior.log_variance)
    return prior


def test_equation_1():
    logits = rows(N + M, 2)
    assert_same_with_gradients(adversarial_loss(logits, W[LABELS]), paper_adversarial(logits), logits)


def test_equation_2_and_that_the_closed_form_is_the_expected_log_ratio_of_equation_9(prior):
    posterior = DiagonalGaussian(rows(1, LATENT), rows(1, LATENT))
    z = DiagonalGaussian(*(part.expand(200_000, -1) for part in posterior)).sample()
    log_q = Normal(posterior.mean, (posterior.log_variance / 2).exp()).log_prob(z).sum(1)
    log_p = [Normal(mu, (v / 2).exp()).log_prob(z).sum(1) for mu, v in zip(prior.mean, prior.log_variance, strict=True)]
    closed = [alignment_loss(one_class[None].log(), posterior, prior, PSEUDO[:0]) for one_class in torch.eye(CLASSES)]
    assert_close(torch.stack(closed), torch.stack([(log_q - one).mean() for one in log_p]), rtol=0.02, atol=0)


def test_equation_4_samples_the_encoders_gaussian():
    encoder, x = GaussianEncoder(WIDTH, LATENT).double(), rows(1, WIDTH)
    torch.nn.init.normal_(encoder.log_variance.bias)
    posterior, z = encoder(x), encoder(x.expand(200_000, -1)).sample()
    assert_close(posterior.mean, encoder.mean(x))
    assert_close(z.mean(0), posterior.mean[0], atol=0.03, rtol=0)
    assert_close(z.var(0), posterior.log_variance[0].exp(), atol=0, rtol=0.02)


@pytest.mark.parametrize("gamma", [0.0, 0.7])
def test_equations_5_6_and_17(gamma):
    logits = rows(N + M, CLASSES)
    ours = classification_loss(logits, LABELS, W[LABELS], PSEUDO, entropy_weight=gamma)
    assert_same_with_gradients(ours, paper_class(logits) + gamma * paper_entropy(logits), logits)


def test_equation_6_has_no_target_term_when_no_row_is_confident():
    logits = rows(N + M, CLASSES)
    ours = classification_loss(logits, LABELS, W[LABELS], torch.full((M,), UNLABELLED))
    assert_close(ours, mean(-W[y] * softmax(row)[y].log() for row, y in zip(logits[:N], LABELS, strict=True)))


def test_equations_3_and_8():
    decoded, x = rows(N + M, WIDTH), rows(N + M, WIDTH)
    ours = reconstruction_loss(decoded, x, W[LABELS])
    assert_same_with_gradients(ours, paper_reconstruction(decoded, x), decoded)
    assert torch.autograd.grad(ours, x, allow_unused=True) == (None,)


def test_equation_9(prior):
    logits, posterior = rows(N + M, CLASSES), DiagonalGaussian(rows(N + M, LATENT), rows(N + M, LATENT))
    ours, papers = alignment_loss(logits, posterior, prior, PSEUDO), paper_alignment(logits, posterior, prior)
    assert_same_with_gradients(ours, papers, logits, *posterior, *prior.parameters())


def test_equation_10_over_chunks_and_with_an_empty_class():
    z = rows(N, LATENT).detach()
    centers, counts = class_centers(zip(z.split(4), LABELS.split(4), strict=True), z.new_empty(CLASSES + 1, LATENT))
    papers = [mean(row for row, label in zip(z, LABELS, strict=True) if label == y) for y in range(CLASSES)]
    assert_close(centers[:CLASSES], torch.stack(papers))
    assert counts.tolist() == [3, 2, 2, 2, 0]


def test_equation_11():
    z, centers = rows(M, LATENT), rows(CLASSES, LATENT)
    assert_close(CenterSimilarity(centers)(z), torch.stack([paper_similarity(row, centers) for row in z]))


@pytest.mark.parametrize("temperature", [1.0, 0.05])
def test_equations_12_to_16(temperature):
    source, target, centers = (rows(count, LATENT).detach() for count in (N, 30, CLASSES))
    threshold = mean(softmax(paper_similarity(z, centers) / temperature).max() for z in source)
    soft = [softmax(paper_similarity(z, centers) / temperature) for z in target]
    confident = [p for p in soft if p.max() >= threshold]
    assert 0 < len(confident) < len(soft)

    assert confidence_threshold(source.split(4), centers, temperature) == pytest.approx(float(threshold), rel=1e-9)
    order = torch.randperm(30)
    labels, mass = label_target(
        [(part, target[part]) for part in order.split(8)], 30, centers, float(threshold), temperature
    )
    assert labels.tolist() == [int(p.argmax()) if p.max() >= threshold else UNLABELLED for p in soft]
    assert_close(class_weights(mass, W), mean(confident) / mean(confident).max())


def test_the_weights_stay_when_no_row_is_confident():
    labels, mass = label_target([(torch.arange(M), rows(M, LATENT))], M, rows(CLASSES, LATENT), threshold=1.0)
    assert (labels == UNLABELLED).all()
    assert_close(class_weights(mass, W), W)


def test_the_temperature_is_half_the_sources_mean_gap():
    source, centers = rows(N, LATENT).detach(), rows(CLASSES, LATENT).detach()
    ranked = [paper_similarity(z, centers).sort().values for z in source]
    assert source_temperature(source, centers) == pytest.approx(float(mean(s[-1] - s[-2] for s in ranked)) / 2)


@pytest.mark.parametrize("mmd_weight", [0.0, 0.4])
def test_equations_7_and_18(mmd_weight):
    alpha, beta, gamma = 0.3, 0.5, 0.7
    settings = Settings(
        latent_size=LATENT,
        adversarial_weight=alpha,
        variational_weight=beta,
        entropy_weight=gamma,
        mmd_weight=mmd_weight,
        absent_weight=0,
    )
    objective, x = Objective(WIDTH, CLASSES, N, settings).double().eval(), rows(N + M, WIDTH).detach()
    reversal = objective.adversarial.loss.grl
    reversal.lo = reversal.hi = -1.0  # which passes the gradient on as it is
    posterior = objective.predictor.encoder(x)
    torch.manual_seed(1)
    z = posterior.sample()
    logits = objective.predictor.classifier(z)
    variational = paper_reconstruction(objective.decoder(z), x) / math.sqrt(WIDTH)
    variational = variational + paper_alignment(logits, posterior, objective.prior) / LATENT
    papers = paper_class(logits) + alpha * paper_adversarial(objective.adversarial.loss.domain_discriminator(z))
    papers = papers + beta * variational + gamma * paper_entropy(logits)

    torch.manual_seed(1)
    loss, terms = objective(x[:N], LABELS, x[N:], PSEUDO, W)
    papers = papers + mmd_weight * mmd(z[:N], z[N:], x_weight=W[LABELS])
    tolerance = {"rtol": 0, "atol": 1e-5 if mmd_weight else 1e-9}
    assert_close(loss, papers, **tolerance)
    assert_close(*(torch.autograd.grad(x, list(objective.parameters())) for x in (loss, papers)), **tolerance)
    assert ("mmd" in terms) == bool(mmd_weight)


def test_the_encoder_works_against_the_discriminator():
    settings = Settings(
        latent_size=LATENT,
        adversarial_weight=1,
        variational_weight=0,
        entropy_weight=0,
        pseudo_label_weight=0,
        absent_weight=0,
    )
    objective, x = Objective(WIDTH, CLASSES, N, settings, ramp_steps=1).double().eval(), rows(N + M, WIDTH).detach()
    objective.adversarial.loss.grl.iter_num = 1000
    encoder, critic = (
        objective.predictor.encoder.linear.weight,
        next(objective.adversarial.loss.domain_discriminator.parameters()),
    )
    torch.manual_seed(1)
    loss, _ = objective(x[:N], LABELS, x[N:], PSEUDO, 0 * W)  # which leaves the target's half of equation 1
    torch.manual_seed(1)
    domain_logits = objective.adversarial.loss.domain_discriminator(objective.predictor.encoder(x).sample())
    plain = torch.autograd.grad(adversarial_loss(domain_logits, 0 * W[LABELS]), (encoder, critic))
    assert_close(torch.autograd.grad(loss, (encoder, critic)), (-plain[0], plain[1]))

"""The networks of equations 2 to 5."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

HIDDEN_SIZE = 128
LOG_VARIANCE_LIMIT = 10.0  # keeps exp() finite on an outlying row


class DiagonalGaussian(NamedTuple):
    """One Gaussian with diagonal covariance per row."""

    mean: Tensor  # (n, latent)
    log_variance: Tensor  # (n, latent)

    def sample(self) -> Tensor:
        """Draws one point per row by reparameterisation, so that gradients reach both parameters."""
        return torch.addcmul(self.mean, torch.randn_like(self.mean), (0.5 * self.log_variance).exp())


class GaussianEncoder(nn.Module):
    """Equation 4: maps rows (n, in_features) to q(z|x). The mean is a linear map plus a learned correction."""

    def __init__(self, in_features: int, latent_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, latent_size, bias=False)
        self.hidden = nn.Linear(in_features, HIDDEN_SIZE)
        self.correction = nn.Linear(HIDDEN_SIZE, latent_size)
        self.log_variance = nn.Linear(HIDDEN_SIZE, latent_size)
        with torch.no_grad():
            # What training never touches keeps its random start, and the target lies in just such directions.
            self.hidden.weight *= 0.1

    def mean(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.correction(self.hidden(x).relu_())

    def forward(self, x: Tensor) -> DiagonalGaussian:
        hidden = self.hidden(x).relu_()
        log_variance = self.log_variance(hidden).clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)
        return DiagonalGaussian(self.linear(x) + self.correction(hidden), log_variance)


class Predictor(nn.Module):
    """The networks that prediction needs: the encoder, and equation 5's classifier before its softmax."""

    def __init__(self, in_features: int, latent_size: int, classes: int) -> None:
        super().__init__()
        self.encoder = GaussianEncoder(in_features, latent_size)
        self.classifier = nn.Linear(latent_size, classes)

    def embed(self, x: Tensor) -> Tensor:
        """Posterior means, (n, latent_size)."""
        return self.encoder.mean(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.embed(x))


class ClassPrior(nn.Module):
    """Equation 2: a learned N(mean[y], exp(log_variance[y]) I) for each class y."""

    def __init__(self, classes: int, latent_size: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.randn(classes, latent_size))
        self.log_variance = nn.Parameter(torch.zeros(classes))

"""Published methods to compare with, each as a term over the public module of its loss.

Kernels, temperatures and weights are those of TLlib's scripts, or the paper's where it has none.
"""

import torch
from torch import Tensor, nn

from pdavi_fast.adaptation.cdan import ConditionalDomainAdversarialLoss
from pdavi_fast.adaptation.coral import CorrelationAlignmentLoss
from pdavi_fast.adaptation.dan import MultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.adaptation.dann import DomainAdversarialLoss
from pdavi_fast.adaptation.dsan import LocalMaximumMeanDiscrepancy
from pdavi_fast.adaptation.iwan import ImportanceWeightModule
from pdavi_fast.adaptation.jan import JointMultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.adaptation.mcc import MinimumClassConfusionLoss
from pdavi_fast.adaptation.pada import ClassWeightModule
from pdavi_fast.method.anchors import AnchorRows
from pdavi_fast.method.labeller import Labeller, Labelling
from pdavi_fast.method.paper.networks import Predictor
from pdavi_fast.method.paper.pseudo_labels import UNLABELLED
from pdavi_fast.method.streams import Streams
from pdavi_fast.method.terms import Step
from pdavi_fast.modules import DomainDiscriminator, GaussianKernel
from pdavi_fast.ops import entropy
from pdavi_fast.ops.reverse_gradient import reverse_gradient

DISCRIMINATOR_SIZE = 256
WIDEST_OUTER_PRODUCT = 4096  # beyond it, CDAN's paper takes the randomised map
RANDOMISED_SIZE = 1024


class Dan(nn.Module):
    """MK-MMD between the latent rows."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.loss = MultipleKernelMaximumMeanDiscrepancy(_kernels())

    def forward(self, step: Step) -> Tensor:
        return self.loss(step.source_latent, step.target_latent)


class Jan(nn.Module):
    """Joint MMD between the latent rows and the predictions."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        on_predictions = GaussianKernel(sigma=0.92, track_running_stats=False)
        self.loss = JointMultipleKernelMaximumMeanDiscrepancy([_kernels(), [on_predictions]], linear=False)

    def forward(self, step: Step) -> Tensor:
        source = step.source_latent, step.source_logits.softmax(1)
        target = step.target_latent, step.target_logits.softmax(1)
        return _ramp(step) * self.loss(source, target)


class Lmmd(nn.Module):
    """DSAN: MMD within each class, the target's rows weighted by their predictions."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.loss = LocalMaximumMeanDiscrepancy(_kernels())

    def forward(self, step: Step) -> Tensor:
        predictions = step.target_logits.detach().softmax(1)
        return 0.5 * _ramp(step) * self.loss(step.source_latent, step.target_latent, step.source_labels, predictions)


class Coral(nn.Module):
    """The gap between the latent rows' means and covariances."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.loss = CorrelationAlignmentLoss()

    def forward(self, step: Step) -> Tensor:
        return self.loss(step.source_latent, step.target_latent)


class Dann(nn.Module):
    """A domain discriminator behind a gradient reversal. With `ClassWeights` that are not all 1, it is PADA."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.loss = _adversarial_loss(latent_size, batch_norm=True)

    def forward(self, step: Step) -> Tensor:
        target_weights = step.source_weights.mean().expand(len(step.target_latent))  # so that the sides weigh the same
        return self.loss(*_reversed(step), step.source_weights, target_weights)


class Cdan(nn.Module):
    """A discriminator on the outer product of the latent rows and the predictions."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        randomized = latent_size * classes > WIDEST_OUTER_PRODUCT
        self.loss = ConditionalDomainAdversarialLoss(
            DomainDiscriminator(RANDOMISED_SIZE if randomized else latent_size * classes, DISCRIMINATOR_SIZE),
            randomized=randomized,
            num_classes=classes,
            features_dim=latent_size,
            randomized_dim=RANDOMISED_SIZE,
        )
        self.loss.grl = nn.Identity()

    def forward(self, step: Step) -> Tensor:
        source, target = _reversed(step)
        return self.loss(step.source_logits, source, step.target_logits, target)


class Mcc(nn.Module):
    """How much the target's predictions confuse pairs of classes."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.loss = MinimumClassConfusionLoss(temperature=2.5)

    def forward(self, step: Step) -> Tensor:
        return self.loss(step.target_logits)


class Iwan(nn.Module):
    """One discriminator weighs the source's rows for a second, adversarial one, and the target's entropy is lowered."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.weighing, self.adversarial = (_adversarial_loss(latent_size, batch_norm=False) for _ in range(2))

    def forward(self, step: Step) -> Tensor:
        source, target = step.source_latent.detach(), step.target_latent.detach()
        weights = ImportanceWeightModule(self.weighing.domain_discriminator).get_importance_weight(source)
        return (
            4.5 * self.weighing(source, target)
            + 3 * self.adversarial(*_reversed(step), weights)
            + 0.1 * entropy(step.target_logits.softmax(1), reduction="mean")
        )


TERMS = {
    "dan": Dan,
    "jan": Jan,
    "lmmd": Lmmd,
    "coral": Coral,
    "dann": Dann,
    "cdan": Cdan,
    "mcc": Mcc,
    "pada": Dann,
    "iwan": Iwan,
}


class ClassWeights(Labeller):
    """These methods take no pseudo-labels. PADA weighs each class by the target's predictions, and the others by 1."""

    def __init__(self, method: str, target_rows: int) -> None:
        super().__init__()
        self.weigh, self.target_rows = ClassWeightModule() if method == "pada" else None, target_rows

    def forward(self, predictor: Predictor, streams: Streams, anchors: AnchorRows, class_weights: Tensor) -> Labelling:
        logits = predictor(anchors.target)
        guesses = logits.argmax(1)
        weights = class_weights if self.weigh is None else self.weigh(logits)
        return Labelling(guesses.new_full((self.target_rows,), UNLABELLED), weights, guesses, guesses)


def _kernels() -> list[GaussianKernel]:
    return [GaussianKernel(alpha=2.0**power) for power in range(-3, 2)]


def _ramp(step: Step) -> Tensor:
    """The papers' 2 / (1 + exp(-10 progress)) - 1."""
    return torch.tanh(5 * step.progress)


def _reversed(step: Step) -> tuple[Tensor, ...]:
    """Both sides' latent rows behind the reversal, which follows the progress and so needs no counter of its own."""
    return reverse_gradient(step.latent, _ramp(step)).split([len(step.source_latent), len(step.target_latent)])


def _adversarial_loss(latent_size: int, *, batch_norm: bool) -> DomainAdversarialLoss:
    return DomainAdversarialLoss(DomainDiscriminator(latent_size, DISCRIMINATOR_SIZE, batch_norm), grl=nn.Identity())

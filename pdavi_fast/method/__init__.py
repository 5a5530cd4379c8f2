"""Partial domain adaptation by variational inference (Choudhuri et al., arXiv 2212.01590), whole and in parts."""

from pdavi_fast.method.anchors import AnchorRows
from pdavi_fast.method.fitted import FittedModel
from pdavi_fast.method.labeller import Labeller, Labelling
from pdavi_fast.method.model import AdaptationModel, History
from pdavi_fast.method.objective import Objective
from pdavi_fast.method.paper.labeller import PaperLabeller
from pdavi_fast.method.paper.losses import adversarial_loss, alignment_loss, classification_loss, reconstruction_loss
from pdavi_fast.method.paper.networks import ClassPrior, DiagonalGaussian, GaussianEncoder, Predictor
from pdavi_fast.method.paper.pseudo_labels import (
    UNLABELLED,
    class_centers,
    class_weights,
    confidence_threshold,
    label_target,
    source_temperature,
)
from pdavi_fast.method.propagation.labeller import PropagationLabeller
from pdavi_fast.method.settings import PRESETS, Settings
from pdavi_fast.method.streams import Chunk, Sizes, Streams
from pdavi_fast.method.terms import Step, Term
from pdavi_fast.method.verdict import Verdict

Domains = Streams  # its name in 0.1.0

__all__ = [
    "PRESETS",
    "UNLABELLED",
    "AdaptationModel",
    "AnchorRows",
    "Chunk",
    "ClassPrior",
    "DiagonalGaussian",
    "Domains",
    "FittedModel",
    "GaussianEncoder",
    "History",
    "Labeller",
    "Labelling",
    "Objective",
    "PaperLabeller",
    "Predictor",
    "PropagationLabeller",
    "Settings",
    "Sizes",
    "Step",
    "Streams",
    "Term",
    "Verdict",
    "adversarial_loss",
    "alignment_loss",
    "class_centers",
    "class_weights",
    "classification_loss",
    "confidence_threshold",
    "label_target",
    "reconstruction_loss",
    "source_temperature",
]

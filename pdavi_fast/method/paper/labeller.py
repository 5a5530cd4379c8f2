"""Equations 10 to 16 as a labeller."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pdavi_fast.method.anchors import AnchorRows
from pdavi_fast.method.labeller import Labeller, Labelling
from pdavi_fast.method.paper import pseudo_labels as equations
from pdavi_fast.method.paper.networks import Predictor
from pdavi_fast.method.paper.pseudo_labels import UNLABELLED, TargetLabels
from pdavi_fast.method.streams import AllReduce, Streams, single_process
from pdavi_fast.modules.center_similarity import CenterSimilarity
from pdavi_fast.ops import pseudo_label


@dataclass(frozen=True)
class CenterClassifier:
    """Equation 12: classifies latent rows by their Jensen-Shannon similarity to class centres."""

    centers: Tensor  # (known classes, latent), divided by `scale`
    known: Tensor  # (known classes,) the numbers of the classes that have a centre
    classes: int
    scale: Tensor  # () equation 11 softmaxes each row, and of rows with large entries would see only the largest
    temperature: float

    @classmethod
    def of(cls, centers: Tensor, counts: Tensor, source_latent: Tensor, temperature: float | None) -> Self:
        """From `class_centers`. Without a `temperature`, the rows `source_latent` set it."""
        scale, known = centers.square().mean().sqrt().clamp(min=1), counts.nonzero()[:, 0]
        scaled = centers[known] / scale
        temperature = temperature or equations.source_temperature(source_latent / scale, scaled)
        return cls(scaled, known, len(centers), scale, temperature)

    def moved_to(self, centers: Tensor, counts: Tensor) -> Self:
        known = counts.nonzero()[:, 0]
        return type(self)(centers[known] / self.scale, known, self.classes, self.scale, self.temperature)

    def logits(self, latent: Tensor) -> Tensor:
        """(rows, classes), with -inf for a class that has no centre."""
        logits = CenterSimilarity(self.centers)(latent / self.scale).div_(self.temperature)
        return logits.new_full((len(latent), self.classes), -torch.inf).index_copy_(1, self.known, logits)

    def labels(self, latent: Tensor) -> Tensor:
        return self.known[pseudo_label(latent / self.scale, self.centers, temperature=self.temperature)[0]]

    def threshold(self, source_latent: Iterable[Tensor], all_reduce: AllReduce = single_process) -> float:
        """Equation 16."""
        scaled = (latent / self.scale for latent in source_latent)
        return equations.confidence_threshold(scaled, self.centers, self.temperature, all_reduce)

    def label_target(self, predictor: Predictor, streams: Streams, rows: int, threshold: float) -> TargetLabels:
        """Equations 13 and 14 on all `rows` of the target."""
        chunks = ((chunk.rows, predictor.embed(chunk.features).div_(self.scale)) for chunk in streams.target)
        labels, mass = equations.label_target(
            chunks, rows, self.centers, threshold, self.temperature, streams.all_reduce
        )
        return TargetLabels(
            self.known[labels.clamp(min=0)].where(labels >= 0, UNLABELLED),
            mass.new_zeros(self.classes).index_copy_(0, self.known, mass),
        )


class PaperLabeller(Labeller):
    def __init__(self, target_rows: int, temperature: float | None) -> None:
        super().__init__()
        self.target_rows, self.temperature = target_rows, temperature

    def forward(self, predictor: Predictor, streams: Streams, anchors: AnchorRows, class_weights: Tensor) -> Labelling:
        labelled = ((predictor.embed(chunk.features), chunk.source_labels) for chunk in streams.source)
        centers, counts = equations.class_centers(labelled, predictor.classifier.weight, streams.all_reduce)
        classifier = CenterClassifier.of(centers, counts, predictor.embed(anchors.source), self.temperature)
        source_latent = (predictor.embed(chunk.features) for chunk in streams.source)
        threshold = classifier.threshold(source_latent, streams.all_reduce)
        pseudo_labels, mass = classifier.label_target(predictor, streams, self.target_rows, threshold)
        guesses = classifier.labels(predictor.embed(anchors.target))
        return Labelling(pseudo_labels, equations.class_weights(mass, class_weights), guesses, guesses)

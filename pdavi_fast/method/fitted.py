"""What training leaves for prediction."""

from typing import Self

import torch
from torch import Tensor, nn

from pdavi_fast.method.confidence import Confidences
from pdavi_fast.method.paper.networks import Predictor
from pdavi_fast.method.precision import full_precision
from pdavi_fast.method.preparation.feature_map import FeatureMap
from pdavi_fast.method.verdict import Verdict

PRESENT_WEIGHT = 0.1


class FittedModel(nn.Module):
    """Its size depends on the width and the classes, and not on the rows that it was trained on."""

    class_weights: Tensor  # (classes,)

    def __init__(
        self,
        feature_map: FeatureMap,
        chosen: Predictor,
        source_only: Predictor,
        confidences: Confidences,
        class_weights: Tensor,
        verdict: Verdict,
    ) -> None:
        super().__init__()
        self.feature_map, self.chosen, self.source_only, self.verdict = feature_map, chosen, source_only, verdict
        self.confidences = confidences
        self.register_buffer("class_weights", class_weights)

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor], features: int, classes: int, verdict: Verdict) -> Self:
        feature_map, latent_size = FeatureMap(features, classes), state["chosen.classifier.weight"].shape[1]
        chosen, source_only = (Predictor(feature_map.width, latent_size, classes) for _ in range(2))
        model = cls(
            feature_map, chosen, source_only, Confidences(feature_map.width, classes), torch.empty(classes), verdict
        )
        model.load_state_dict(state)
        return model.requires_grad_(False)

    @property
    def present(self) -> Tensor:
        """(classes,) bool: which classes the target is judged to hold."""
        return self.class_weights >= PRESENT_WEIGHT

    def embed(self, features: Tensor, *, source_only: bool = False) -> Tensor:
        """Posterior means (n, latent size) of raw features."""
        return (self.source_only if source_only else self.chosen).embed(self.feature_map(features))

    def logits(self, features: Tensor, *, source_only: bool = False) -> Tensor:
        """Class logits (n, classes) of raw features."""
        return (self.source_only if source_only else self.chosen)(self.feature_map(features))

    @full_precision()
    def probabilities(self, features: Tensor, *, source_only: bool = False) -> Tensor:
        """Calibrated class probabilities (n, classes) of raw features. Each row's are in the order of its logits."""
        rows = self.feature_map(features)
        if source_only:
            return self.confidences.source_only(rows, self.source_only(rows))
        return self.confidences.chosen(rows, self.chosen(rows))

"""Weights on rows and classes, which several methods share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.ops import checks, entropy


def compute_tempered_softmax(name: str, logits: Tensor, temperature: float) -> Tensor:
    """Return softmax(logits / temperature) in at least float32. Errors refer to `logits` as `name`."""
    checks.check_matrix(name, logits)
    if logits.numel() == 0:
        raise ValueError(f"{name} must have at least one row and one class, not shape {tuple(logits.shape)}")
    accumulator_dtype = get_accumulator_dtype(logits)
    return ((logits if logits.dtype is accumulator_dtype else logits.to(accumulator_dtype)) / temperature).softmax(1)


def compute_entropy_weights(probabilities: Tensor) -> Tensor:
    """Return 1 + exp(-entropy) for each row, with no gradient. It is 2 for a one-hot row and decreases towards 1."""
    return entropy(probabilities.detach()).neg_().exp_().add_(1)


def apply_weights(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None else values * weights.to(values.dtype)


class ClassGroups:
    """Partitions the classes into `class_indices`, which occur in a partial target, and the others."""

    def __init__(self, class_indices: Sequence[int] | None) -> None:
        self.present = None  # pickled modules store this name
        if class_indices is not None:
            self.present = torch.tensor([int(label) for label in class_indices], dtype=torch.int64)

    def compute_mean_weights(self, weights: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of `weights` over the `labels` in each group, or 0 for a group with no labels."""
        if self.present is None:
            raise ValueError("get_partial_classes_weight needs partial_classes_index")
        self.present = self.present.to(labels.device)
        in_target = (labels[:, None] == self.present).any(1)
        groups = torch.stack([in_target, ~in_target]).to(get_accumulator_dtype(weights))
        group_means = (groups * weights).sum(1) / groups.sum(1).clamp_min(1)
        return group_means[0], group_means[1]

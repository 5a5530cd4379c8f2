"""The class weights of Partial Adversarial Domain Adaptation (Cao et al., 2018)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pdavi_fast.modules.row_weights import ClassGroups, compute_tempered_softmax
from pdavi_fast.ops import checks

__all__ = ["AutomaticUpdateClassWeightModule", "ClassWeightModule"]


class ClassWeightModule(nn.Module):
    """Each class's mean of softmax(outputs / temperature), over the largest: from (n, classes) to (classes,).

    The result has no gradient.

    Example:
        >>> ClassWeightModule()(torch.tensor([[9.0, 0, 0], [9, 0, 0], [0, 9, 0]])).round(decimals=2)
        tensor([1.0000, 0.5000, 0.0000])
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = checks.check_positive("temperature", temperature)

    def forward(self, outputs: Tensor) -> Tensor:
        mass = compute_tempered_softmax("outputs", outputs.detach(), self.temperature).sum(0)
        return mass.div_(mass.max())


class AutomaticUpdateClassWeightModule:
    """Holds `.class_weight`, at first all ones, and estimates it anew on every `update_steps`-th call of `step()`.

    Args:
        data_loader: batches of the target, each a tensor or a sequence that starts with one. Labels are not read.
        classifier: gives logits in eval mode.
        partial_classes_index: the classes that the target truly has, for `get_partial_classes_weight` alone.
    """

    def __init__(
        self,
        update_steps: int,
        data_loader: Iterable[Any],
        classifier: nn.Module,
        num_classes: int,
        device: torch.device | str,
        temperature: float = 0.1,
        partial_classes_index: Sequence[int] | None = None,
    ) -> None:
        checks.check_positive("update_steps", update_steps)
        self.update_steps = update_steps
        self.data_loader = data_loader
        self.classifier = classifier
        self.device = device
        self.class_weight_module = ClassWeightModule(temperature)
        self.class_weight = torch.ones(num_classes, device=device)
        self.num_steps = 0
        self.partial_classes_index = partial_classes_index
        self._class_groups = ClassGroups(partial_classes_index)

    def step(self) -> None:
        self.num_steps += 1
        if self.num_steps % self.update_steps == 0:
            weights = self.class_weight_module(self._compute_target_logits())
            if len(weights) != len(self.class_weight):
                raise ValueError(f"classifier gives {len(weights)} classes, not num_classes={len(self.class_weight)}")
            self.class_weight = weights

    def get_class_weight_for_cross_entropy_loss(self) -> Tensor:
        return self.class_weight

    def get_class_weight_for_adversarial_loss(
        self, source_labels: Tensor, target_rows: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each source row's class weight, and their mean for each of `target_rows`: by default as many."""
        source = self.class_weight[source_labels]
        return source, source.mean().expand(source.shape if target_rows is None else (target_rows,)).clone()

    def get_partial_classes_weight(self) -> tuple[Tensor, Tensor]:
        """For monitoring: the mean weight of the classes in `partial_classes_index`, and that of the others."""
        return self._class_groups.compute_mean_weights(
            self.class_weight, torch.arange(len(self.class_weight), device=self.device)
        )

    @torch.no_grad()
    def _compute_target_logits(self) -> Tensor:
        modes = {layer: layer.training for layer in self.classifier.modules()}  # some may be frozen
        self.classifier.eval()
        try:
            inputs = (batch if isinstance(batch, Tensor) else batch[0] for batch in self.data_loader)
            logits = [self.classifier(rows.to(self.device)) for rows in inputs]
        finally:
            for layer, training in modes.items():
                layer.training = training
        if not logits:
            raise ValueError("data_loader gave no batch")
        return torch.cat(logits)

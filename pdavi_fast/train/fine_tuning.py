"""The feed that trains a backbone together with the method."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pdavi_fast.backbones.embedding import IndexedSamples, embed_samples, input_of, run_backbone
from pdavi_fast.backbones.workers import map_ahead
from pdavi_fast.method import AdaptationModel, Streams
from pdavi_fast.method.schedule import WARMUP_RATE
from pdavi_fast.train.feeds import FeatureFeed, StepInputs

SOURCE_ONLY_RATE = 0.1  # of the backbone's learning rate, at its peak in a run that is all warm-up


class TuningFeed(FeatureFeed):
    """Uses the frozen features until the classifier has warmed up, then augmented samples through the backbone.

    The backbone stays in eval mode: batches of two domains would otherwise shift its BatchNorm statistics, and
    differently on each rank.
    """

    steps_between_checks = 1

    def __init__(
        self,
        model: AdaptationModel,
        *,
        backbone: nn.Module,
        samples: dict[str, IndexedSamples],
        learning_rate: float,
        **frozen: Any,
    ) -> None:
        super().__init__(model, **frozen)
        self.backbone, self.samples, self.learning_rate = backbone, samples, learning_rate
        # A source-only model is all warm-up, so there the backbone joins in at a fixed share of the steps.
        self.first_tuned_step = model.warmup if model.settings.adapt else model.steps // 6
        if not model.settings.adapt:
            self.learning_rate *= SOURCE_ONLY_RATE / WARMUP_RATE

    @property
    def phase_starts(self) -> set[int]:
        return super().phase_starts | {self.first_tuned_step}

    def streams(self, step: int) -> Streams:
        model = self.model
        if (
            step > self.first_tuned_step
            and model.refresh_steps
            and (step in model.refresh_steps or step == model.steps)
        ):
            self.rows = {side: embed_samples(self.backbone, self.samples[side], self.ranks) for side in self.rows}
            self.start()
        return super().streams(step)

    def inputs(self, phase: range) -> Iterable[StepInputs]:
        if phase.start < self.first_tuned_step:
            return super().inputs(phase)
        return map_ahead(self._load, phase, max(side.workers for side in self.samples.values()))

    def _features(self, side: str, inputs: StepInputs) -> Tensor:
        if f"{side}_samples" not in inputs:
            return super()._features(side, inputs)
        return run_backbone(self.backbone, inputs[f"{side}_samples"], self.device)

    def _load(self, step: int) -> StepInputs:
        drawn = self._draw(step, self._sides(step))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.augment_seed + step)
            batches = {side: self.samples[side].load(rows.tolist(), True) for side, rows in drawn.items()}
        return drawn | {f"{side}_samples": input_of(batch) for side, batch in batches.items()}

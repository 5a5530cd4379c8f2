"""Small data sets and a tiny backbone for the tests of data, training and the command line."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

from pdavi_fast import PartialAdapter
from pdavi_fast.runs.checkpoints import Checkpoints
from pdavi_fast.train.callbacks import Callback

NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox"])
PRESENT = 3
COLOURS = {"blue": (40, 40, 220), "green": (40, 200, 40), "red": (220, 40, 40)}


class Task(NamedTuple):
    source: np.ndarray
    labels: np.ndarray
    target: np.ndarray
    target_labels: np.ndarray


def mark_slow_except(names: Collection[str], *fast_names: str) -> list:
    """Return `names` as cases for `parametrize`, with all but `fast_names` marked slow."""
    assert set(fast_names) <= set(names)
    return [name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names]


def blobs(rows: int = 180, width: int = 12) -> Task:
    """Well-separated classes. The target is shifted, and holds the first three."""
    generator = np.random.default_rng(0)
    centres = 3 * generator.normal(size=(len(NAMES), width))
    labels, target_labels = np.arange(rows) % len(NAMES), np.arange(rows // 2) % PRESENT
    source, target = (centres[y] + 0.5 * generator.normal(size=(len(y), width)) for y in (labels, target_labels))
    return Task(source.astype(np.float32), NAMES[labels], (target + 0.3).astype(np.float32), NAMES[target_labels])


def shifted(noise: float = 1.0) -> Task:
    """A shift that misleads the classifier which training starts from, so that only learning labels the target."""
    generator = np.random.default_rng(0)
    centres = 0.8 * generator.normal(size=(len(NAMES), 64))
    labels, target_labels = np.arange(180) % len(NAMES), np.arange(120) % PRESENT
    source, target = (centres[y] + noise * generator.normal(size=(len(y), 64)) for y in (labels, target_labels))
    target += 3 * generator.normal(size=64) + 0.5 * (centres[1] - centres[0])
    return Task(source.astype(np.float32), NAMES[labels], target.astype(np.float32), NAMES[target_labels])


def write_task(folder: Path, task: Task) -> tuple[Path, Path]:
    np.savez(folder / "source.npz", features=task.source, labels=task.labels)
    np.savez(folder / "target.npz", features=task.target, labels=task.target_labels)
    return folder / "source.npz", folder / "target.npz"


def write_images(folder: Path, classes: list[str], count: int, seed: int = 0) -> Path:
    """Noisy squares of each class's colour."""
    generator = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = (np.array(COLOURS[name]) + generator.normal(0, 25, (40, 48, 3))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index:02d}.png")
    return folder


def write_backbone(folder: Path, seed: int = 0) -> str:
    """A randomly initialised timm model for 32x32 images, in a folder."""
    import timm

    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


class StopAt(Callback):
    """Ends a run at the first check from `step` on."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_check(self, training, steps) -> None:
        if training.done >= self.step:
            raise KeyboardInterrupt


def fit_in_two_parts(adapter: PartialAdapter, task: Task, folder: Path, step: int) -> PartialAdapter:
    embedded = adapter.embed_task(*task[:3])
    with pytest.raises(KeyboardInterrupt):
        adapter.fit_embedded(embedded, [Checkpoints(folder, 0), StopAt(step)])
    return adapter.fit_embedded(embedded, [Checkpoints(folder, 1000)])


def assert_same_fit(first: PartialAdapter, second: PartialAdapter) -> None:
    np.testing.assert_equal(first.loss_curves_, second.loss_curves_)
    torch.testing.assert_close(first.model_.state_dict(), second.model_.state_dict(), rtol=0, atol=0)

"""Writes two kinds of deliberately weak Office-31 features, for the evaluation's --backbone option.

python -m bench.adaptation.weak_features OFFICE31_IMAGES OUT
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.datasets import ImageFolder

from bench.adaptation.tasks import DOMAINS

SIDE, ORIENTATIONS = 64, 9


def thumbnails(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 8).flatten(1)


def gradients(images: Tensor) -> Tensor:
    """Histograms of the grey image's gradient orientations, in 5 x 5 cells."""
    down, across = torch.gradient(images.mean(1, keepdim=True), dim=(2, 3))
    bins = (torch.atan2(down, across) % math.pi / math.pi * ORIENTATIONS).long().clamp(max=ORIENTATIONS - 1)
    votes = torch.zeros(len(images), ORIENTATIONS, SIDE, SIDE).scatter_(1, bins, torch.hypot(across, down))
    return F.avg_pool2d(votes, SIDE // 5).sqrt().flatten(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="folder of the three domains' class folders")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    for domain in DOMAINS:
        folder = ImageFolder(options.images / domain, lambda image: np.array(image.resize((SIDE, SIDE))))
        images = torch.from_numpy(np.stack([image for image, _ in folder])).permute(0, 3, 1, 2).float()
        for describe in (thumbnails, gradients):
            (kind := options.out / describe.__name__).mkdir(parents=True, exist_ok=True)
            np.savez(kind / f"{domain}.npz", features=describe(images).numpy(), labels=folder.targets)


if __name__ == "__main__":
    main()

"""Trains DAN, JAN and DANN, beside a source-only network, on two moons that are rotated in the target domain.

    python examples/dan_jan_dann.py [--steps 600]

It needs torch alone. The target's labels are used for the printed accuracy and for nothing else.
"""

import argparse
import math

import torch
from torch import nn

from pdavi_fast import CrossEntropyLoss
from pdavi_fast.alignment.dan import MultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.alignment.dann import DomainAdversarialLoss
from pdavi_fast.alignment.jan import JointMultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.modules.domain_discriminator import DomainDiscriminator
from pdavi_fast.modules.kernels import GaussianKernel

METHODS = ("source only", "DAN", "JAN", "DANN")
WIDTH, BATCH = 32, 128


def moons(rows, degrees):
    labels, angle = torch.randint(2, (rows,)), math.pi * torch.rand(rows)
    points = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], 1) * (1 - 2 * labels[:, None])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points + 0.1 * torch.randn(rows, 2)) @ torch.tensor([[cos, sin], [-sin, cos]]), labels


def transfer_loss(method):
    kernels = [GaussianKernel(alpha=2.0**k) for k in range(-3, 2)]
    if method == "DAN":
        return MultipleKernelMaximumMeanDiscrepancy(kernels)
    if method == "JAN":  # one list of kernels for the features, one for the predictions
        predictions = [GaussianKernel(sigma=0.92, track_running_stats=False)]
        return JointMultipleKernelMaximumMeanDiscrepancy([kernels, predictions], linear=False)
    return DomainAdversarialLoss(DomainDiscriminator(WIDTH, WIDTH)) if method == "DANN" else None


def train(method, source, labels, target, steps):
    encoder = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
    head, classify, transfer = nn.Linear(WIDTH, 2), CrossEntropyLoss(), transfer_loss(method)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, head, transfer]).parameters(), lr=5e-3)
    for _ in range(steps):
        rows = torch.randint(len(source), (BATCH,))
        f_s, f_t = encoder(source[rows]), encoder(target[torch.randint(len(target), (BATCH,))])
        loss = classify(head(f_s), labels[rows])
        if method == "JAN":
            loss = loss + transfer([f_s, head(f_s).softmax(1)], [f_t, head(f_t).softmax(1)])
        elif transfer is not None:
            loss = loss + transfer(f_s, f_t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return nn.Sequential(encoder, head)


def main(steps=600, seed=0):
    accuracies = {}
    for method in METHODS:
        torch.manual_seed(seed)
        (source, labels), (target, target_labels) = moons(2000, degrees=0), moons(2000, degrees=30)
        model = train(method, source, labels, target, steps)
        accuracies[method] = 100 * (model(target).argmax(1) == target_labels).float().mean().item()
        print(f"{method:12} {accuracies[method]:.1f}% of the target")
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))

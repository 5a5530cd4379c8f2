"""Terms as users write them: some that a graph can replay, and some that it would get wrong."""

import itertools
import math
import random

import torch
from torch import nn

from pdavi_fast import DomainAdversarialLoss, DomainDiscriminator, GaussianKernel, MultipleKernelMaximumMeanDiscrepancy

LATENT = 64


def size(step):
    return step.target_latent.square().mean()


def scheduled(step):
    return step.progress * size(step) / math.sqrt(2)


class Dan(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = MultipleKernelMaximumMeanDiscrepancy([GaussianKernel(alpha=2.0**k) for k in (-1, 0, 1)])

    def forward(self, step):
        return self.loss(step.source_latent, step.target_latent)


class Dann(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = DomainAdversarialLoss(DomainDiscriminator(LATENT, 8))

    def forward(self, step):
        return self.loss(step.source_latent, step.target_latent, step.class_weights[step.source_labels])


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(), nn.LazyLinear(1))

    def forward(self, step):
        return (self.head(step.target_latent) - 1).square().mean()


class AverageInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.average = nn.Buffer(torch.zeros(LATENT))

    def forward(self, step):
        self.average.lerp_(step.source_latent.detach().mean(0), 0.1)
        return (step.target_latent.mean(0) - self.average).square().mean()


class AverageReplaced(AverageInPlace):
    def forward(self, step):
        self.average = self.average.lerp(step.source_latent.detach().mean(0), 0.1)
        return (step.target_latent.mean(0) - self.average).square().mean()


class LateStart(nn.Module):
    calls = 0

    def forward(self, step):
        self.calls += 1
        return size(step) * (self.calls > 8)


def counting_in_a_closure():
    calls = []
    return lambda step: size(step) * (calls.append(1) or len(calls) > 8)


def counting_with_an_iterator():
    calls = itertools.count()
    return lambda step: size(step) * (next(calls) > 8)


def drawing_in_python():
    generator = random.Random(0)
    return lambda step: size(step) * (generator.random() < 0.2)


def reading_a_value(step):
    return size(step) * math.exp(-float(step.progress))


def picking_rows(step):
    return step.target_latent[step.pseudo_labels >= 0].square().sum() / 1000


REPLAYABLE = {
    "function": lambda: scheduled,
    **{kind.__name__: kind for kind in (Dan, Dann, Lazy, AverageInPlace)},
}
NOT_REPLAYABLE = {
    **{make.__name__: make for make in (AverageReplaced, LateStart)},
    **{make.__name__: make for make in (counting_in_a_closure, counting_with_an_iterator, drawing_in_python)},
    "reading_a_value": lambda: reading_a_value,
    "picking_rows": lambda: picking_rows,
}

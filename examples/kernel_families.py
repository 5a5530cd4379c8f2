"""Compare MNIST and UCI digits under several kernels, then align them with a Laplace MK-MMD term.

    python examples/kernel_families.py [--steps 400] [--seed 0]

It needs the `train` extra, which holds both data sets. The target's labels are used only for the printed scores.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

import pdavi_fast as pf
from pdavi_fast.data.digits import mnist_digits, uci_digits

CLASS_COUNT, PIXEL_COUNT, MAX_PIXEL_VALUE = 10, 64, 16
FEATURE_WIDTH, BATCH_SIZE = 64, 128
MMD_WEIGHTS = {"source only": 0.0, "Laplace MK-MMD": 1.0}


class Domain(NamedTuple):
    pixels: Tensor  # (n, 64), in [0, 1]
    labels: Tensor  # (n,)


class NetworkScores(NamedTuple):
    accuracy: float  # on the target, in percent
    mmd_term: float  # between the features of all source rows and all target rows
    cka: float  # between the target's pixels and its features
    target_features: Tensor


class Results(NamedTuple):
    source: Domain
    target: Domain
    energy_distance: float
    kid: float
    class_distances: Tensor  # (10, 10): the energy distance from each source class to each target class
    networks: dict[str, NetworkScores]


def load_domain(load_arrays) -> Domain:
    pixels, labels = map(torch.from_numpy, load_arrays())
    return Domain(pixels / MAX_PIXEL_VALUE, labels)


def compute_class_distances(source: Domain, target: Domain) -> Tensor:
    """Return the energy distance from each source class to each target class, from one call on 20 groups."""
    pixels = torch.cat([source.pixels, target.pixels])
    groups = torch.cat([source.labels, target.labels + CLASS_COUNT])
    distances = pf.pairwise_mmd(pixels, groups, group_count=2 * CLASS_COUNT, kernel="energy")
    return distances[:CLASS_COUNT, CLASS_COUNT:]


def build_mmd_loss() -> nn.Module:
    return pf.MultipleKernelMaximumMeanDiscrepancy([pf.LaplaceKernel(alpha=2.0**k) for k in range(-3, 2)])


def train_network(source: Domain, target_pixels: Tensor, mmd_weight: float, steps: int) -> tuple[nn.Module, nn.Module]:
    """Return an encoder and its head, trained on the source's cross-entropy plus `mmd_weight` times MK-MMD."""
    encoder = nn.Sequential(nn.Linear(PIXEL_COUNT, 128), nn.ReLU(), nn.Linear(128, FEATURE_WIDTH), nn.ReLU())
    head = nn.Linear(FEATURE_WIDTH, CLASS_COUNT)
    classification_loss, mmd_loss = pf.CrossEntropyLoss(), build_mmd_loss()
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=3e-3)
    for _ in range(steps):
        source_indices = torch.randint(len(source.pixels), (BATCH_SIZE,))
        target_indices = torch.randint(len(target_pixels), (BATCH_SIZE,))
        source_features = encoder(source.pixels[source_indices])
        loss = classification_loss(head(source_features), source.labels[source_indices])
        if mmd_weight:
            loss = loss + mmd_weight * mmd_loss(source_features, encoder(target_pixels[target_indices]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return encoder, head


@torch.no_grad()
def score_network(encoder: nn.Module, head: nn.Module, source: Domain, target: Domain) -> NetworkScores:
    target_features = encoder(target.pixels)
    return NetworkScores(
        accuracy=100 * (head(target_features).argmax(1) == target.labels).float().mean().item(),
        mmd_term=build_mmd_loss()(encoder(source.pixels), target_features).item(),
        cka=pf.cka(target.pixels, target_features).item(),
        target_features=target_features,
    )


def print_results(results: Results) -> None:
    print(f"Source: {len(results.source.pixels)} MNIST digits. Target: {len(results.target.pixels)} UCI digits.")
    print(f"Energy distance {results.energy_distance:.4f}, KID {results.kid:.4f}, both on the pixels\n")
    print("Digit  Energy distance between the domains  Nearest source digit")
    for digit, distances in enumerate(results.class_distances.T):
        print(f"{digit:5}  {distances[digit]:35.3f}  {distances.argmin():20}")
    print("\nNetwork         Target accuracy  MK-MMD term  CKA with the pixels")
    for name, scores in results.networks.items():
        print(f"{name:14}  {scores.accuracy:14.1f}%  {scores.mmd_term:11.4f}  {scores.cka:19.3f}")


def main(steps: int = 400, seed: int = 0) -> Results:
    source, target = load_domain(mnist_digits), load_domain(uci_digits)
    networks = {}
    for name, mmd_weight in MMD_WEIGHTS.items():
        torch.manual_seed(seed)  # both networks get the same initial weights and the same batches
        encoder, head = train_network(source, target.pixels, mmd_weight, steps)
        networks[name] = score_network(encoder, head, source, target)
    results = Results(
        source,
        target,
        energy_distance=pf.mmd(source.pixels, target.pixels, kernel="energy").item(),
        kid=pf.mmd(source.pixels, target.pixels, kernel="polynomial", unbiased=True).item(),
        class_distances=compute_class_distances(source, target),
        networks=networks,
    )
    print_results(results)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))

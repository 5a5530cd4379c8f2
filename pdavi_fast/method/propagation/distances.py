"""Cosine distances from target rows to one another and to the source's classes."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ROWS = 256  # rows compared with all others at a time
LIFT = 2  # the extra coordinate of `on_sphere`, in typical entries
TINY = 1e-6  # the resolution of a float32 cosine
SHARPNESS = 12.0  # a class at distance d gets evidence d^-12 ...
TYPICAL_MARGIN = 3.0  # ... or a higher power, until the best class leads by this many nats on average


def on_sphere(x: Tensor, level: Tensor) -> Tensor:
    """Unit rows with one more coordinate. Wide rows keep only their direction, narrow ones their length too.

    `level` is the root mean square of a typical entry.
    """
    return F.normalize(torch.cat([x, (LIFT * level).expand(len(x), 1)], 1))


def nearest_rows(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cosine distances to, and numbers of, each unit row's `count` nearest other rows."""
    best, numbers = x.new_empty(len(x), count), x.new_empty(len(x), count, dtype=torch.int64)
    for start in range(0, len(x), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        cosines = x[block] @ x.T
        cosines.diagonal(start).fill_(-2)
        best[block], numbers[block] = cosines.topk(count)
    return (1 - best).clamp(min=0), numbers


class ClassDistances(NamedTuple):
    """Logarithms of cosine distances from rows to classes, each (rows, classes). An empty class is far from all."""

    to_center: Tensor
    to_nearest: Tensor
    rows: Tensor  # the measured rows, on the sphere

    @classmethod
    def measure(cls, source: Tensor, labels: Tensor, centers: Tensor, x: Tensor) -> Self:
        level = source.square().mean().sqrt()
        source, x = on_sphere(source, level), on_sphere(x, level)
        classes = len(centers)
        to_center = (x @ on_sphere(centers, level).T).masked_fill_(labels.bincount(minlength=classes) == 0, -1)
        to_nearest = torch.empty_like(to_center)
        for block, out in zip(x.split(BLOCK_ROWS), to_nearest.split(BLOCK_ROWS), strict=True):
            cosines = source @ block.T
            best = cosines.new_full((classes, len(block)), -1)
            out.copy_(best.scatter_reduce_(0, labels[:, None].expand_as(cosines), cosines, "amax").T)
        return cls(_log_distance_(to_center), _log_distance_(to_nearest), x)

    def with_moved_centers(
        self, x: Tensor, soft_labels: Tensor, centers: Tensor, weights: Tensor, level: Tensor
    ) -> Self:
        """Measures to the centres of the rows `x` themselves, pooled with the source's `centers` at `weights` rows.

        Each row is left out of the centres that it is measured to, or it would vote for its own label.
        """
        sums, counts = soft_labels.T @ x + weights[:, None] * centers, soft_labels.sum(0) + weights
        squares, products, lift = x.square().sum(1, keepdim=True), x @ sums.T, (LIFT * level) ** 2
        others = (counts - soft_labels).clamp(min=1e-3)
        lengths = (sums.square().sum(1) - 2 * soft_labels * products + soft_labels**2 * squares).clamp(min=0)
        norms = ((squares + lift) * (lengths / others**2 + lift)).sqrt().clamp(min=1e-30)
        cosines = ((products - soft_labels * squares) / others + lift) / norms
        return self._replace(to_center=_log_distance_(cosines.masked_fill_(weights == 0, -1)))

    def evidence(self, exemplar_share: float) -> Tensor:
        """Logits (rows, classes). They differ by log ratios of distances, whether classes are tight or loose."""
        closeness = torch.lerp(self.to_center, self.to_nearest, exemplar_share).neg_()
        best = closeness.topk(2).values
        margin = (best[:, 0] - best[:, 1]).mean().clamp(min=1e-4)
        return closeness.mul_((TYPICAL_MARGIN / margin).clamp(min=SHARPNESS))


def _log_distance_(cosines: Tensor) -> Tensor:
    return cosines.neg_().add_(1).clamp_(min=TINY).log_()

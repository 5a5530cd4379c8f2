"""The calls that work on rows of logits or probabilities, and the plain matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.protocol.common import allocate_contiguous, get_accumulator_dtype

# How cross-entropy rows are combined. WEIGHTED_MEAN divides by the summed class weights of the targets not ignored.
NONE, SUM, MEAN, WEIGHTED_MEAN = range(4)


class JsDivergence(NamedTuple):
    """Each row against each centre, clamped to [0, ln 2]. A negative probability gives NaN."""

    x: Tensor
    centers: Tensor
    from_logits: bool

    def allocate_outputs(self) -> Tensor:
        return self.x.new_empty(self.x.shape[0], self.centers.shape[0], dtype=get_accumulator_dtype(self.x))


class JsGradients(NamedTuple):
    grad_x: Tensor
    grad_centers: Tensor


class JsDivergenceBackward(NamedTuple):
    """It takes no notice of the clamp."""

    grad: Tensor
    x: Tensor
    centers: Tensor
    from_logits: bool

    def allocate_outputs(self) -> JsGradients:
        return JsGradients(allocate_contiguous(self.x), allocate_contiguous(self.centers))


class PseudoLabelOutputs(NamedTuple):
    labels: Tensor
    confidence: Tensor
    class_mass: Tensor


class PseudoLabel(NamedTuple):
    """A NaN row makes the class mass NaN."""

    x: Tensor
    centers: Tensor
    temperature: float | Tensor
    threshold: float | Tensor

    def allocate_outputs(self) -> PseudoLabelOutputs:
        x, rows = self.x, self.x.shape[0]
        confidence = x.new_empty(rows, dtype=get_accumulator_dtype(x))
        labels = x.new_empty(rows, dtype=torch.int64)
        return PseudoLabelOutputs(labels, confidence, confidence.new_empty(self.centers.shape[0]))


class CrossEntropyOutputs(NamedTuple):
    loss: Tensor
    statistics: Tensor
    gradient: Tensor


class CrossEntropyEntropy(NamedTuple):
    """The loss, and statistics for the backward pass.

    With z = logits - max, row i of those holds: the max, Σ exp z - 1 (summed without the 1, so that confident rows keep
    their digits), and the mean of z under the softmax. Row n holds what the summed loss was divided by: 1 where that
    would be 0. `target` is int64; a tensor `entropy_weight` is 0-d or (n,). A label out of range raises IndexError on a
    CPU and gives NaN elsewhere.

    `with_gradient` comes only with a scalar loss of float32 or bfloat16 logits, and asks for their gradient too. A back
    end that gains nothing by that may return one with no rows.
    """

    logits: Tensor
    target: Tensor
    class_weight: Tensor | None
    sample_weight: Tensor | None
    entropy_weight: float | Tensor
    ignore_index: int
    label_smoothing: float
    reduction: int
    with_gradient: bool

    def allocate_outputs(self) -> CrossEntropyOutputs:
        logits = self.logits
        rows, classes = logits.shape
        statistics = logits.new_empty(rows + 1, 3, dtype=get_accumulator_dtype(logits))
        loss = statistics.new_empty(size=(rows,) if self.reduction == NONE else ())
        return CrossEntropyOutputs(loss, statistics, logits.new_empty(rows if self.with_gradient else 0, classes))


class CrossEntropyEntropyBackward(NamedTuple):
    """The gradient of the logits. `grad` is 0-d or (n,), and `statistics` contiguous."""

    grad: Tensor
    statistics: Tensor
    logits: Tensor
    target: Tensor
    class_weight: Tensor | None
    sample_weight: Tensor | None
    entropy_weight: float | Tensor
    ignore_index: int
    label_smoothing: float

    def allocate_outputs(self) -> Tensor:
        return allocate_contiguous(self.logits)


class ScaleInPlace(NamedTuple):
    """Multiplies contiguous float32 or bfloat16 `values` by a 0-d `factor`, which is usually 1, and returns them."""

    values: Tensor
    factor: Tensor

    def allocate_outputs(self) -> Tensor:
        return self.values


class RowProducts(NamedTuple):
    """Writes a bᵀ to the contiguous `products`, and returns them. CPU tensors only."""

    a: Tensor  # (n, d)
    b: Tensor  # (m, d)
    products: Tensor  # (n, m)

    def allocate_outputs(self) -> Tensor:
        return self.products


class Entropy(NamedTuple):
    """The entropy of each row."""

    probabilities: Tensor

    def allocate_outputs(self) -> Tensor:
        return self.probabilities.new_empty(
            self.probabilities.shape[0], dtype=get_accumulator_dtype(self.probabilities)
        )


class EntropyBackward(NamedTuple):
    """-grad (1 + log p), with p floored as in `reference.floored_probability`."""

    grad: Tensor
    probabilities: Tensor

    def allocate_outputs(self) -> Tensor:
        return allocate_contiguous(self.probabilities)

"""Cross-entropy losses on the fused kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from pdavi_fast.backends import selection
from pdavi_fast.ops import checks
from pdavi_fast.ops.cross_entropy import cross_entropy, cross_entropy_entropy

# On a CPU, up to this many logits torch's kernel takes less time than the call overhead of the fused one.
_MAX_SMALL_BATCH_LOGITS = 48_000
# It is also faster for rows of one to eight SIMD vectors, and for up to three classes.
_SIMD_LANE_COUNT = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)
_native_functions: Any = torch._C._nn  # saves the microsecond of overhead in `torch.nn.functional`


def _convert_class_weights(weights: Tensor | Sequence[float] | None) -> Tensor | None:
    if weights is None or isinstance(weights, Tensor):
        return weights
    return torch.tensor(weights, dtype=torch.get_default_dtype())


def _try_native_loss(loss: nn.CrossEntropyLoss, logits: Tensor, target: Tensor) -> Tensor | None:
    """Return the loss from torch's kernel if that is faster and gives the same result, and otherwise None.

    That kernel takes two microseconds, so every attribute access here is a measurable cost.
    """
    (row_count, class_count), dtype = logits.shape, logits.dtype
    has_short_rows = dtype is torch.float32 and _SIMD_LANE_COUNT <= class_count <= 8 * _SIMD_LANE_COUNT
    if row_count * class_count > _MAX_SMALL_BATCH_LOGITS and class_count > 3 and not has_short_rows:
        return None
    weight, reduction, ignore_index = loss._buffers["weight"], _REDUCTIONS[loss.reduction], loss.ignore_index
    # torch gives a NaN gradient to an ignored row whose softmax is NaN.
    may_have_ignored_rows = logits.requires_grad and (
        ignore_index in target.tolist() if row_count < 128 else target.min().item() <= ignore_index
    )
    if may_have_ignored_rows or dtype in _HALF_DTYPES:
        log_p = logits.log_softmax(1, torch.float32 if dtype in _HALF_DTYPES else dtype)
        if may_have_ignored_rows and not (column := log_p.data.select(1, 0)).equal(column):
            return None
        result = _native_functions.nll_loss(log_p, target, weight, reduction, ignore_index)
    else:
        result = _native_functions.cross_entropy_loss(logits, target, weight, reduction, ignore_index)
    return None if reduction == 1 and math.isnan(result.item()) else result  # NaN if all targets are ignored


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """torch's `CrossEntropyLoss`, fused for class indices. "mean" divides by the targets' weights, or is 0 without any.

    Shapes: input (C,), (N, C) or (N, C, d1, ...), and a target of the same shape without C. Targets that are
    probabilities go to torch's own kernel, and so do small batches on a CPU.
    """

    def __init__(self, weight: Tensor | Sequence[float] | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(_convert_class_weights(weight), *args, **kwargs)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if (
            not is_compiling()
            and type(input) in _PLAIN_TENSOR_TYPES
            and input.is_cpu
            and not self.label_smoothing
            and selection._forced is None
            and not _len_torch_dispatch_stack()
            and not _is_tracing()
        ):
            try:
                if (loss := _try_native_loss(self, input, target)) is not None:
                    return loss
            except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
                pass  # the fused path accepts the input, or raises an error that names the argument
        options = self.weight, self.ignore_index, self.label_smoothing, self.reduction
        checks.check_tensor("input", input)
        checks.check_tensor("target", target)
        if type(input).__name__ == "DTensor":  # torch has sharding rules for this loss
            return super().forward(input, target)
        if input.dim() == 2 and target.dim() == 1:
            return cross_entropy(input, target, *options)
        if target.is_floating_point() and target.shape == input.shape:
            return super().forward(input, target)
        if input.dim() == 0:
            raise ValueError("input must have a class dimension, but it is 0-d")
        classes_last = input.movedim(1, -1) if input.dim() > 1 else input
        target_shape = classes_last.shape[:-1]
        if target.shape != target_shape and not (input.dim() == 1 and target.shape == (1,)):
            raise ValueError(f"target must have shape {tuple(target_shape)}, not {tuple(target.shape)}")
        loss = cross_entropy(classes_last[None].flatten(0, -2), target.reshape(-1), *options)
        return loss.view(target_shape) if self.reduction == "none" else loss


class CrossEntropyEntropyLoss(nn.Module):
    """The loss of row i is sample_weightᵢ · CEᵢ + entropy_weightᵢ · H(softmax(logitsᵢ)); see `cross_entropy_entropy`.

    Shapes: logits (n, classes) and target (n,). An `entropy_weight` given to the call replaces the module's.

    Example:
        >>> loss = CrossEntropyEntropyLoss(entropy_weight=0.1)
        >>> loss(torch.randn(4, 3), torch.tensor([0, 2, -100, -100])).shape  # two rows without labels
        torch.Size([])
    """

    class_weight: Tensor | None

    def __init__(
        self,
        class_weight: Tensor | Sequence[float] | None = None,
        entropy_weight: float = 0.0,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        checks.check_option("reduction", reduction, ("none", "mean", "sum"))
        self.register_buffer("class_weight", _convert_class_weights(class_weight))
        self.entropy_weight = entropy_weight
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.reduction = reduction

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        sample_weight: Tensor | None = None,
        entropy_weight: float | Tensor | None = None,
    ) -> Tensor:
        return cross_entropy_entropy(
            logits,
            target,
            class_weight=self.class_weight,
            sample_weight=sample_weight,
            entropy_weight=self.entropy_weight if entropy_weight is None else entropy_weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )

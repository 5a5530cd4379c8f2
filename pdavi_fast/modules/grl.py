"""Gradient reversal (Ganin and Lempitsky, 2015)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.ops import checks
from pdavi_fast.ops.operator import is_traced, is_transformed
from pdavi_fast.ops.reverse_gradient import reverse_gradient, reverse_gradient_eagerly


class GradientReverseFunction(torch.autograd.Function):
    """`apply(input, coeff=1.0)` copies its input, and multiplies the gradient by -coeff."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *coeff: float | Tensor) -> Tensor:
        ctx.coeff = coeff
        return input.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (grad * -ctx.coeff[0], None) if ctx.coeff else -grad


class GradientReverseLayer(nn.Module):
    """Copies its input, and multiplies the gradient by -coeff."""

    def forward(self, input: Tensor, coeff: float | Tensor = 1.0) -> Tensor:
        return reverse_gradient(input, coeff)


class WarmStartGradientReverseLayer(nn.Module):
    """Copies its input, and at step i multiplies the gradient by -(lo + (hi - lo) tanh(alpha · i / 2 max_iters)).

    The step advances with `step()`, or with every call if `auto_step`. It is saved in the state dict.
    """

    def __init__(
        self, alpha: float = 1.0, lo: float = 0.0, hi: float = 1.0, max_iters: float = 1000.0, auto_step: bool = False
    ) -> None:
        super().__init__()
        checks.check_positive("max_iters", max_iters)
        self.alpha = alpha
        self.lo = lo
        self.hi = hi
        self.max_iters = max_iters
        self.auto_step = auto_step
        # A tensor, because torch.compile would specialise on each value of an int.
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64))

    @property
    def iter_num(self) -> int:
        """The number of steps taken."""
        return int(self.steps)

    @iter_num.setter
    def iter_num(self, value: int) -> None:
        self.steps.fill_(value)

    def reset_parameters(self) -> None:
        self.steps.zero_()

    def step(self) -> None:
        steps: Any = self._buffers["steps"]
        if is_transformed() and not torch._C._functorch.is_functorch_wrapped_tensor(steps):
            with torch._C._DisableFuncTorch():  # torch.func forbids mutating a captured tensor
                steps.add_(1)
        else:
            steps.add_(1)

    def forward(self, input: Tensor) -> Tensor:
        steps: Any = self._buffers["steps"]  # faster than nn.Module's attribute look-up
        rate = self.alpha / (2 * self.max_iters)
        is_eager = steps.is_cpu and input.is_cpu and not is_traced(input)
        progress = (
            math.tanh(steps.item() * rate) if is_eager else (steps.to(get_accumulator_dtype(input)) * rate).tanh()
        )
        if self.auto_step:
            self.step()
        coeff = self.lo + (self.hi - self.lo) * progress
        return (
            reverse_gradient_eagerly(input, coeff)
            if is_eager and type(coeff) is float
            else reverse_gradient(input, coeff)
        )

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        was_meta = self.steps.is_meta
        super()._apply(*arguments, **options)
        if was_meta:  # `to_empty` leaves it uninitialised, and weight initialisers skip buffers
            self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        steps = torch.zeros_like(self.steps, device="cpu") if self.steps.is_meta else self.steps
        state_dict.setdefault(f"{prefix}steps", steps)  # dalib and TLlib save none
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, lo={self.lo}, hi={self.hi}, max_iters={self.max_iters}, auto_step={self.auto_step}"

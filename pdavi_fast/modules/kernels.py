"""The kernels that have a bandwidth, as modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pdavi_fast.ops import checks
from pdavi_fast.ops.kernel_matrix import compute_single_kernel
from pdavi_fast.ops.operator import is_transformed


class Bandwidth:
    """The value that overrides a kernel's `sigma`. It is a separate object because `nn.Module.__setattr__` is slow."""

    def __init__(self, square: float | Tensor | None = None) -> None:
        self.square = square  # assigned by the user
        self.estimate: tuple[Tensor, int] | None = None  # an operation's σs and this kernel's index in them


class RadialKernel(nn.Module):
    """The base class of kernels with a bandwidth σ, which map (..., n, d) rows to their (..., n, n) matrix.

    Args:
        sigma: the bandwidth, which is used only with `track_running_stats=False`. An `nn.Parameter` is learned.
        track_running_stats: estimate σ² from each batch, in eval mode too.
        alpha: that estimate is `alpha` times the mean of the batch's n² squared distances.
    """

    kind: ClassVar[str]  # a key of `KERNEL_FORMULAS`

    def __init__(
        self, sigma: float | Tensor | None = None, track_running_stats: bool = True, alpha: float = 1.0
    ) -> None:
        super().__init__()
        self.sigma = sigma
        self.track_running_stats = track_running_stats
        self.alpha = alpha
        if not track_running_stats:
            self.get_fixed_sigma()  # raises if there is none

    def __setattr__(self, name: str, value: Any) -> None:
        # Validating on assignment avoids a check in every call.
        if name == "alpha":
            value = checks.check_positive(name, value.item() if isinstance(value, Tensor) else value)
        if name in ("sigma", "sigma_square"):
            if not (value is None or isinstance(value, Tensor)):
                value = checks.check_positive(name, value)
            self._parameters.pop(name, None)
            self.bandwidth = Bandwidth(value if name == "sigma_square" else None)
        if name != "sigma_square":
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter):
            self._parameters[name] = value

    @property
    def sigma_square(self) -> Tensor | None:
        """σ² as last estimated, for each batch entry, or as last assigned; until then, the square of `sigma`."""
        square = self.bandwidth.square
        if self.bandwidth.estimate is not None:
            sigmas, index = self.bandwidth.estimate
            square = torch.atleast_1d(sigmas)[..., index].square()  # a pickle from 0.2.0 may hold a scalar
        elif square is None and self.sigma is not None:
            square = self.sigma**2
        return None if square is None else torch.as_tensor(square)

    def get_fixed_sigma(self) -> Any:
        """Return the σ to use with `track_running_stats` off: a float, or a given or estimated tensor."""
        bandwidth = self.bandwidth
        square = bandwidth.square if bandwidth.estimate is None else self.sigma_square
        sigma = self.sigma if square is None else square**0.5
        if sigma is None:
            raise ValueError("sigma is needed with track_running_stats=False")
        return sigma

    def forward(self, X: Tensor) -> Tensor:
        if not self.track_running_stats:
            return compute_single_kernel(X, None, self.kind, self.get_fixed_sigma(), alpha=1.0).kernel
        kernel, sigmas = compute_single_kernel(X, None, self.kind, None, self.alpha)
        if not is_transformed():  # a transform's tensors must not outlive it
            self.bandwidth.estimate = sigmas, 0
        return kernel

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}" if self.track_running_stats else f"sigma={self.get_fixed_sigma()}"


class GaussianKernel(RadialKernel):
    """The matrix exp(-‖xᵢ - xⱼ‖² / 2σ²), with the arguments and shapes of `RadialKernel`.

    Example:
        >>> kernel = GaussianKernel(alpha=2.0)
        >>> kernel(torch.tensor([[0.0], [1.0]]))[0], kernel.sigma_square
        (tensor([1.0000, 0.6065]), tensor(1.))
    """

    kind = "gaussian"


class LaplaceKernel(RadialKernel):
    """The matrix exp(-‖xᵢ - xⱼ‖ / σ), with the arguments and shapes of `RadialKernel`.

    Example:
        >>> kernel = LaplaceKernel(alpha=2.0)
        >>> kernel(torch.tensor([[0.0], [1.0]]))[0], kernel.sigma_square
        (tensor([1.0000, 0.3679]), tensor(1.))
    """

    kind = "laplace"


class InverseMultiquadricKernel(RadialKernel):
    """The matrix (1 + ‖xᵢ - xⱼ‖² / σ²)^(-1/2), with the arguments and shapes of `RadialKernel`.

    Example:
        >>> kernel = InverseMultiquadricKernel(alpha=2.0)
        >>> kernel(torch.tensor([[0.0], [1.0]]))[0], kernel.sigma_square
        (tensor([1.0000, 0.7071]), tensor(1.))
    """

    kind = "imq"


class CauchyKernel(RadialKernel):
    """The matrix 1 / (1 + ‖xᵢ - xⱼ‖² / σ²), with the arguments and shapes of `RadialKernel`.

    Example:
        >>> kernel = CauchyKernel(alpha=2.0)
        >>> kernel(torch.tensor([[0.0], [1.0]]))[0], kernel.sigma_square
        (tensor([1.0000, 0.5000]), tensor(1.))
    """

    kind = "cauchy"

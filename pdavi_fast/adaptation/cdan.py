"""Conditional Domain Adversarial Networks (Long et al., 2018)."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from pdavi_fast.adaptation.dann import (
    ImageClassifier,
    compute_accuracy_percent,
    compute_log_likelihoods,
    compute_source_logits,
)
from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.modules.checkpoints import fill_missing_state
from pdavi_fast.modules.grl import WarmStartGradientReverseLayer
from pdavi_fast.modules.row_weights import compute_entropy_weights
from pdavi_fast.ops import checks
from pdavi_fast.ops.bilinear import bilinear, compute_outer_product
from pdavi_fast.reference import reduce_rows

__all__ = ["ConditionalDomainAdversarialLoss", "ImageClassifier", "MultiLinearMap", "RandomizedMultiLinearMap"]

_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter, FakeTensor)  # torch.export traces with the last


class MultiLinearMap(nn.Module):
    """Each row's outer product: from features (n, d) and predictions (n, classes) to (n, classes · d)."""

    def forward(self, f: Tensor, g: Tensor) -> Tensor:
        _check_rows("f", f, "g", g)
        return compute_outer_product(f, g)


class RandomizedMultiLinearMap(nn.Module):
    """(f Rf) ⊙ (g Rg) / √output_dim, whose inner products estimate those of the outer products. Rf and Rg are fixed."""

    def __init__(self, features_dim: int, num_classes: int, output_dim: int = 1024) -> None:
        super().__init__()
        for name, size in (("features_dim", features_dim), ("num_classes", num_classes), ("output_dim", output_dim)):
            checks.check_positive(name, size)
        self.output_dim = output_dim
        self.Rf = nn.Buffer(torch.empty(features_dim, output_dim))
        self.Rg = nn.Buffer(torch.empty(num_classes, output_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.Rf.normal_()
        self.Rg.normal_()

    def forward(self, f: Tensor, g: Tensor) -> Tensor:
        _check_rows("f", f, "g", g)
        checks.check_shape("f", f, (f.shape[0], self.Rf.shape[0]), f)
        checks.check_shape("g", g, (f.shape[0], self.Rg.shape[0]), f)
        return (f @ self.Rf.to(f)) * ((g * self.output_dim**-0.5) @ self.Rg.to(g))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if fill_missing_state(self, state_dict, prefix):
            warnings.warn(
                f"the checkpoint lacks {prefix}Rf and {prefix}Rg, which TLlib does not save, so the present ones stay: "
                "its discriminator fits them only if they were drawn from the same seed",
                stacklevel=2,
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


class ConditionalDomainAdversarialLoss(nn.Module):
    """The discriminator's cross-entropy on features joined with predictions, with the features' gradient reversed.

    It takes the source's logits (n, classes) and features (n, d), then the target's. The logits get no gradient.

    Args:
        domain_discriminator: from classes · d columns, or `randomized_dim`, to the probability of the source.
        entropy_conditioning: weigh each row by 1 + exp(-entropy), scaled to a mean of 1.
        randomized: join by `RandomizedMultiLinearMap(features_dim, num_classes, randomized_dim)`.
        reduction: "mean" or "sum" over all rows, or "none".
        sigmoid: if false, the discriminator gives two logits, for target and source.

    Example:
        >>> loss = ConditionalDomainAdversarialLoss(DomainDiscriminator(31 * 256, 1024))
        >>> loss(torch.randn(36, 31), torch.randn(36, 256), torch.randn(20, 31), torch.randn(20, 256)).shape
        torch.Size([])
    """

    def __init__(
        self,
        domain_discriminator: nn.Module,
        entropy_conditioning: bool = False,
        randomized: bool = False,
        num_classes: int = -1,
        features_dim: int = -1,
        randomized_dim: int = 1024,
        reduction: str = "mean",
        sigmoid: bool = True,
    ) -> None:
        super().__init__()
        checks.check_option("reduction", reduction, ("none", "mean", "sum"))
        self.domain_discriminator = domain_discriminator
        self.grl: nn.Module = WarmStartGradientReverseLayer(auto_step=True)
        self.map = (
            RandomizedMultiLinearMap(features_dim, num_classes, randomized_dim) if randomized else MultiLinearMap()
        )
        self.entropy_conditioning = entropy_conditioning
        self.reduction = reduction
        self.sigmoid = sigmoid
        self.domain_discriminator_accuracy: Tensor | None = None  # of the last call, in percent

    def forward(self, g_s: Tensor, f_s: Tensor, g_t: Tensor, f_t: Tensor) -> Tensor:
        _check_rows("f_s", f_s, "g_s", g_s)
        _check_rows("f_t", f_t, "g_t", g_t)
        # The maps are linear in the features, so the gradient is reversed here, where there is least of it.
        features = self.grl(torch.cat(checks.check_matrix_pair(f_s, "f_t", f_t, "f_s")))
        logits = torch.cat(checks.check_matrix_pair(g_s, "g_t", g_t, "g_s")).detach()
        probabilities = logits.softmax(1, dtype=get_accumulator_dtype(logits))
        network, network_input = self._split_discriminator(features, probabilities.to(features.dtype))
        source, target = compute_source_logits(network, network_input, self.sigmoid).split([f_s.shape[0], f_t.shape[0]])
        self.domain_discriminator_accuracy = compute_accuracy_percent(source, target)
        losses = -torch.cat(compute_log_likelihoods(source, target))
        if self.entropy_conditioning:
            weights = compute_entropy_weights(probabilities)
            losses = losses * (weights / weights.mean())
        return reduce_rows(losses[:, None] if self.sigmoid else losses, self.reduction)

    def _split_discriminator(
        self, features: Tensor, probabilities: Tensor
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """Return a network and its input.

        They are the discriminator and the output of `map` or, where `bilinear` can replace `map` and the first layer
        at a lower cost, the remaining layers and the first layer's output.
        """
        network = self.domain_discriminator
        if not (_can_bypass_call(self.map, MultiLinearMap) and _can_bypass_call(network, nn.Sequential)):
            return network, self.map(features, probabilities)
        first_layer, *remaining_layers = list(cast(Any, network)) or [None]
        if not _is_plain_linear(first_layer):
            return network, self.map(features, probabilities)
        weight, bias = first_layer.weight, first_layer.bias
        class_count, width = probabilities.shape[1], features.shape[1]
        if weight.shape[1] != class_count * width:
            raise ValueError(
                f"domain_discriminator takes {weight.shape[1]} columns, "
                f"but the outer product of {class_count} classes and {width} features has {class_count * width}"
            )
        outer_product_is_small = width < weight.shape[0] and not features.is_cpu
        needs_one_gradient = torch.is_grad_enabled() and features.requires_grad != weight.requires_grad
        if outer_product_is_small or needs_one_gradient:  # `bilinear` would save nothing, or compute both gradients
            return network, self.map(features, probabilities)
        hidden = bilinear(features, probabilities, weight)
        return partial(_apply_layers, remaining_layers), hidden if bias is None else hidden + bias.to(hidden.dtype)


def _can_bypass_call(module: Any, base: type[nn.Module]) -> bool:
    """Return whether calling `module` runs `base.forward` and nothing else: no override, hook or compiled code."""
    if not isinstance(module, base) or module._compiled_call_impl is not None or "forward" in module.__dict__:
        return False
    actual = type(module)
    if not (
        actual.forward is base.forward and actual.__call__ is base.__call__ and actual._call_impl is base._call_impl
    ):
        return False
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._has_any_global_hook()
    )


def _is_plain_linear(layer: Any) -> bool:
    """Return whether `layer` computes x Wᵀ + b from dense tensors that can be read without side effects.

    The type must match exactly: a subclass, such as the one that a parametrisation creates, may compute `weight` on
    each access. A tensor subclass, such as a quantised weight, may override `F.linear`.
    """
    if type(layer) is not nn.Linear or not _can_bypass_call(layer, nn.Linear):
        return False
    tensors = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
    return all(type(tensor) in _PLAIN_TENSOR_TYPES and tensor.layout == torch.strided for tensor in tensors)


def _apply_layers(layers: list[nn.Module], hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def _check_rows(features_name: str, features: Tensor, name: str, predictions: Tensor) -> None:
    checks.check_matrix(features_name, features)
    checks.check_matrix(name, predictions)
    checks.check_shape(name, predictions, (features.shape[0], predictions.shape[1]), features)

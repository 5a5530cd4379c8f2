"""Convert a timm or torchvision model to a feature extractor, without importing either library.

Pickled classifiers store the paths of `StoredHead` and `GlobalPool`.
"""

import copy
from typing import Any

from torch import Tensor, nn


class StoredHead(nn.Identity):
    """An identity with the checkpoint keys of `head`, as in TLlib's ResNets. They are buffers, so never trained."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        for name, parameter in head.named_parameters():
            self.register_buffer(name, parameter.detach().clone())


class GlobalPool(nn.Module):
    """Average feature maps or token sequences over their positions, to (n, d). An (n, d) input is returned unchanged.

    Args:
        feature_width: d, or -1 if unknown. If only one of axis 1 and the last axis has this size, that is the channel
            axis. Otherwise it is the last axis of a 3-D input, and `channels_last` decides for more dimensions.
        channels_last: feature maps are (n, height, width, d) instead of (n, d, height, width).
    """

    # Defaults for instances pickled by 0.2.0.
    feature_width = -1
    channels_last = False

    def __init__(self, feature_width: int = -1, channels_last: bool = False) -> None:
        super().__init__()
        self.feature_width = feature_width
        self.channels_last = channels_last

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 2:
            return input
        channels_last = self.channels_last or input.dim() == 3
        default_axis = -1 if channels_last else 1
        # The default axis is compared first, so that a tracer adds no guard on a dynamic spatial size.
        if input.shape[default_axis] != self.feature_width and input.shape[-default_axis] == self.feature_width:
            channels_last = not channels_last
        return input.flatten(1, -2).mean(1) if channels_last else input.flatten(2).mean(2)


def build_global_pool(extractor: nn.Module) -> GlobalPool:
    """Return the pooling layer for the output of `extractor`, which is a result of `remove_head`."""
    channels_last = getattr(extractor, "output_fmt", None) == "NHWC"  # timm's declaration of the layout
    return GlobalPool(get_feature_width(extractor) if _has_feature_width(extractor) else -1, channels_last)


def remove_head(backbone: Any) -> Any:
    """Return a copy of a timm or torchvision model that has `out_features` and shares every layer except the head.

    Any other module, and a model that already has an integer `out_features`, is returned unchanged.
    """
    if _has_feature_width(backbone):
        return backbone
    if hasattr(backbone, "dynamo_ctx"):  # a `torch.compile` wrapper, whose copy would call the original model
        return type(backbone)(remove_head(backbone._orig_mod), backbone.dynamo_ctx)
    if hasattr(backbone, "get_classifier"):
        extractor: Any = _remove_timm_head(backbone)
    elif any(base.__module__.startswith("torchvision.models") for base in type(backbone).__mro__):
        extractor = _remove_torchvision_head(backbone)
    else:
        return backbone
    if getattr(backbone, "aux_logits", False):  # Inception and GoogLeNet would return a tuple in training mode
        extractor.aux_logits = False
    if getattr(backbone, "distilled_training", False):  # as would a distilled model
        extractor.distilled_training = False
    return extractor


def get_feature_width(backbone: nn.Module) -> int:
    """Return the number of channels in the output of `remove_head(backbone)`."""
    extractor = remove_head(backbone)
    if not _has_feature_width(extractor):
        raise TypeError(
            "backbone must be a timm or torchvision model, or have an integer `out_features` equal to the width of its "
            f"output; this {type(backbone).__name__} has none"
        )
    return extractor.out_features


def _has_feature_width(backbone: nn.Module) -> bool:
    return hasattr(getattr(backbone, "out_features", None), "__index__")  # CoaT's is None or a list of layer names


def _remove_timm_head(model: Any) -> nn.Module:
    try:
        heads = model.get_classifier()
    except AttributeError:  # with num_classes=0, some models look for the linear layer inside an Identity
        if model.num_classes:
            raise
        heads = nn.Identity()
    heads = heads if isinstance(heads, tuple) else (heads,)  # a distilled model has two
    has_branches = isinstance(heads[0], nn.ModuleList)  # one head for each branch
    layers = [layer for head in heads for layer in head] if has_branches else heads
    extractor = _copy_with_replacements(model, dict.fromkeys(layers, nn.Identity()))
    if has_branches:
        extractor.num_classes = 0  # the model then concatenates the branches' features
    if hasattr(model, "aux_head"):  # VOLO adds its output to the head's
        extractor.aux_head = None
    extractor.out_features = getattr(heads[0], "in_features", None) or _get_timm_width(model)
    return extractor


def _get_timm_width(model: Any) -> int:
    """Return the width of the head's input, which is doubled by global_pool="catavgmax" unless a layer follows."""
    width = getattr(model, "head_hidden_size", model.num_features)
    multipliers = [layer.feat_mult() for layer in model.modules() if hasattr(layer, "feat_mult")]
    return width * max(multipliers, default=1) if width == model.num_features else width


def _remove_torchvision_head(model: nn.Module) -> nn.Module:
    layers = list(model.modules())
    last_layer: Any = [layer for layer in layers if isinstance(getattr(layer, "weight", None), Tensor)][-1]
    head_is_removed = isinstance(layers[-1], nn.Identity)
    extractor = _copy_with_replacements(model, {} if head_is_removed else {last_layer: StoredHead(last_layer)})
    extractor.out_features = last_layer.weight.shape[0 if head_is_removed else 1]
    return extractor


def _copy_with_replacements(module: nn.Module, replacements: dict[Any, Any]) -> Any:
    """Copy `module` and the ancestors of each layer in `replacements`. All other submodules are shared."""
    result = copy.copy(module)
    vars(result).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict | set)})
    for name, child in module.named_children():
        if child in replacements:
            setattr(result, name, replacements[child])
        elif any(layer in replacements for layer in child.modules()):
            setattr(result, name, _copy_with_replacements(child, replacements))
    return result

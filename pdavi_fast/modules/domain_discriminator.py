"""The binary classifier of source and target features."""

from typing import Any

from torch import nn

_DALIB_0_2_LAYERS = {"layer1": "0", "bn1": "1", "layer2": "3", "bn2": "4", "layer3": "6"}


class DomainDiscriminator(nn.Sequential):
    """Two hidden layers, from (n, in_feature) to the probability (n, 1) that each row is from the source.

    It saves TLlib's checkpoint keys, and loads those of TLlib, dalib 0.3 and dalib 0.2.

    Args:
        batch_norm: hidden layers are Linear-BatchNorm-ReLU; otherwise Linear-ReLU-Dropout(0.5).
        sigmoid: if false, the output is two logits (n, 2), for target and source.
    """

    def __init__(self, in_feature: int, hidden_size: int, batch_norm: bool = True, sigmoid: bool = True) -> None:
        super().__init__()
        output_layer = nn.Linear(hidden_size, 1 if sigmoid else 2)  # initialised first, as in TLlib
        for width in (in_feature, hidden_size):
            self.append(nn.Linear(width, hidden_size))
            self.extend([nn.BatchNorm1d(hidden_size), nn.ReLU()] if batch_norm else [nn.ReLU(), nn.Dropout(0.5)])
        self.append(nn.Sequential(output_layer, nn.Sigmoid()) if sigmoid else output_layer)

    def get_parameters(self) -> list[dict[str, Any]]:
        """Return parameter groups for an optimiser, with the learning rate relative to the scheduler's."""
        return [{"params": self.parameters(), "lr": 1.0}]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            layer, _, name = key.removeprefix(prefix).rpartition(".")
            layer = _DALIB_0_2_LAYERS.get(layer, layer)
            if layer == "6" and isinstance(self[6], nn.Sequential):
                layer = "6.0"
            if layer:
                state_dict[f"{prefix}{layer}.{name}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

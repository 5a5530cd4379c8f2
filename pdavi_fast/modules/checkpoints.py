"""Load checkpoints that lack state which this package saves and TLlib does not."""

from typing import Any

from torch import nn


def fill_missing_state(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> bool:
    """If no key of `state_dict` starts with `prefix`, insert the current state of `module` and return True.

    Partial state is left unchanged, so that a strict load reports the missing keys.
    """
    is_missing = not any(key.startswith(prefix) for key in state_dict)
    if is_missing:
        state_dict.update(module.state_dict(prefix=prefix, keep_vars=True))
    return is_missing


class PlainList(nn.ModuleList):
    """Modules that were passed in a Python list. TLlib does not save those, so a checkpoint may omit all of them."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        fill_missing_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

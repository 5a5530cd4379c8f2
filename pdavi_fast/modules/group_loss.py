"""The base of the losses that can span the ranks of a torch.distributed group."""

from typing import Any

import torch.distributed as dist
from torch import nn

from pdavi_fast.ops.group import Group


class _HeldGroup:
    """A reference to a process group, which cannot itself be copied or pickled.

    Deep copies share the reference, and the default group is looked up on each access. Pickled losses store the names
    of this class and of its attribute.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.subgroup = None if group is dist.group.WORLD else group

    def __deepcopy__(self, memo: Any) -> "_HeldGroup":
        return self


class GroupLoss(nn.Module):
    """A module with a `group`, which may be assigned at any time."""

    _held: _HeldGroup | None = None

    def __init__(self, group: Group = None) -> None:
        super().__init__()
        self.group = group

    @property
    def group(self) -> Group:
        return None if self._held is None else self._held.subgroup or dist.group.WORLD

    @group.setter
    def group(self, group: Group) -> None:
        self._held = None if group is None else _HeldGroup(group)

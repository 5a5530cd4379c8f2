"""What all calls share."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Outputs_co = TypeVar("Outputs_co", covariant=True)


class Call(Protocol[Outputs_co]):
    """A named tuple whose first field is a tensor on the call's device."""

    def __getitem__(self, index: Any, /) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def allocate_outputs(self) -> Outputs_co: ...


def get_accumulator_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that sums over `tensor` are kept in."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def allocate_contiguous(template: Tensor) -> Tensor:
    return torch.empty_like(template, memory_format=torch.contiguous_format)

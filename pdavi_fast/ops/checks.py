"""Argument checks. Each error names the argument. No check reads a tensor's values, which would synchronise a GPU."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import get_widest_dtype

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NUMBERS = (float, int, Real)  # the abstract class, which includes numpy's numbers, is the slowest to test


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_floating(name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")


def check_matrix(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.ndim == 2 and value.dtype in FLOAT_DTYPES and value.layout is torch.strided:
        return
    check_floating(name, value)
    raise ValueError(f"{name} must have 2 dimensions (rows, columns), not shape {tuple(value.shape)}")


def check_batched_matrix(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.ndim >= 2 and value.dtype in FLOAT_DTYPES and value.layout is torch.strided:
        return
    check_floating(name, value)
    raise ValueError(f"{name} must have at least 2 dimensions (..., rows, columns), not shape {tuple(value.shape)}")


def check_same_device(name: str, value: Tensor, main: Tensor) -> None:
    if value.device != main.device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {main.device}")


def check_matrix_pair(
    x: Tensor, name: str, other: Tensor, x_name: str = "x", *, batched: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `x` and `other` as matrices of one width, device and dtype, with leading dimensions if `batched`."""
    if type(x) is Tensor and type(other) is Tensor:  # accepts the usual arguments without further function calls
        x_shape, shape, dtype = x.shape, other.shape, x.dtype
        if (
            len(x_shape) == len(shape) == 2
            and x_shape[1] == shape[1]
            and dtype is other.dtype
            and dtype in FLOAT_DTYPES
            and x.layout is other.layout is torch.strided
            and ((x.is_cpu and other.is_cpu) or x.device == other.device)
        ):
            return x, other
    check_rows = check_batched_matrix if batched else check_matrix
    check_rows(x_name, x)
    check_rows(name, other)
    check_same_device(name, other, x)
    if other.shape[-1] != x.shape[-1]:
        raise ValueError(f"{name} has {other.shape[-1]} columns, but {x_name} has {x.shape[-1]}")
    return (x, other) if other.dtype is x.dtype else check_same_dtype(x, name, other, x_name)


def check_same_dtype(x: Tensor, name: str, other: Tensor, x_name: str = "x") -> tuple[Tensor, Tensor]:
    """Return `x` and `other` in one dtype. Different dtypes are promoted under autocast, and otherwise an error."""
    if other.dtype == x.dtype:
        return x, other
    if not torch.is_autocast_enabled(x.device.type):
        raise TypeError(f"{name} is {other.dtype}, but {x_name} is {x.dtype}")
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


def check_weights(name: str, value: Any, length: int, main: Tensor, *, batched: bool = False) -> Tensor | None:
    """Return `value`, of shape (length,) or (length, 1) and any real dtype, as a float vector.

    With `batched` both shapes may have leading dimensions. If `length` is 1 a shape may fit both, and is then read as
    (..., length, 1) if it has as many dimensions as `main`.
    """
    if value is None:
        return None
    if isinstance(value, list | tuple):
        value = torch.tensor(value, dtype=get_widest_dtype(main), device=main.device)
    if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
        value = value.float()
    check_floating(name, value)
    check_same_device(name, value, main)
    if value.shape == (length,):
        return value
    if value.shape == (length, 1) or (batched and value.ndim == main.ndim and value.shape[-2:] == (length, 1)):
        return value[..., 0]
    if batched and value.shape[-1:] == (length,):
        return value
    if batched and value.shape[-2:] == (length, 1):
        return value[..., 0]
    expected = f"(..., {length}) or (..., {length}, 1)" if batched else f"({length},) or ({length}, 1)"
    raise ValueError(f"{name} must have shape {expected}, not {tuple(value.shape)}")


def check_columns(name: str, value: Any, row_count: int, main: Tensor, *, batched: bool = False) -> Tensor:
    """Return `value`, of any real dtype, as a float matrix of `row_count` rows, or a batch of them if `batched`."""
    if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
        value = value.to(torch.promote_types(main.dtype, torch.float32))
    (check_batched_matrix if batched else check_matrix)(name, value)
    check_same_device(name, value, main)
    if value.shape[-2] != row_count:
        raise ValueError(f"{name} must have {row_count} rows, not shape {tuple(value.shape)}")
    return value


def check_indices(name: str, value: Any, rows: Tensor) -> None:
    """Check that `value` holds one integer for each of `rows`."""
    check_tensor(name, value)
    check_same_device(name, value, rows)
    if value.is_floating_point() or value.is_complex() or value.dtype is torch.bool:
        raise TypeError(f"{name} must be integers, not {value.dtype}")
    if value.shape != rows.shape[:1]:
        raise ValueError(f"{name} must have shape ({rows.shape[0]},), not {tuple(value.shape)}")


def check_mmd_row_counts(x_row_count: int, y_row_count: int, unbiased: bool) -> None:
    minimum = 2 if unbiased else 1
    if x_row_count < minimum or y_row_count < minimum:
        requirement = "unbiased MMD needs at least two rows" if unbiased else "MMD needs at least one row"
        raise ValueError(f"{requirement} on each side, but x has {x_row_count} and y has {y_row_count}")


def check_number(name: str, value: Any) -> float:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def check_integer(name: str, value: Any) -> int:
    if not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if type(value) is not float:
        value = check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return value


def check_scalar_tensor(name: str, value: Tensor, main: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Return a one-element tensor as a float tensor of `shape` on `main`'s device."""
    if value.numel() != 1:
        raise ValueError(f"{name} must be a single number, not shape {tuple(value.shape)}")
    return value.reshape(shape).to(main.device, value.dtype if value.dtype in FLOAT_DTYPES else torch.float32)


def check_option(name: str, value: Any, options: Collection[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], main: Tensor) -> None:
    check_same_device(name, value, main)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")

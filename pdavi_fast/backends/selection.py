"""Chooses the back end for a call. Each is imported on first use."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch

from pdavi_fast.backends.crossovers import TRITON_IS_FASTER
from pdavi_fast.backends.protocol import Backend, Call

if TYPE_CHECKING:
    from pdavi_fast.backends import cpu, cuda, triton
    from pdavi_fast.backends import torch as plain_torch

    _CHECKED_BY_MYPY: tuple[Backend, ...] = cpu, cuda, triton, plain_torch

Function = Callable[[Any], Any]

NAMES = ("cpu", "cuda", "triton", "torch")
# Naming the candidates by device keeps a CPU program from importing Triton.
_BY_DEVICE = {"cpu": ("cpu", "torch"), "cuda": ("cuda", "triton", "torch")}
_NO_GPU_KERNEL = ("signed_columns", "row_products")

# Process-wide rather than per thread, because autograd runs a GPU's backward pass on a thread of its own.
_forced: str | None = os.environ.get("PDAVI_FAST_BACKEND") or None


@functools.cache
def _load_backend(name: str) -> Backend | str:
    """Return the back end, or the reason why it is not available."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    try:
        return cast(Backend, importlib.import_module(f"pdavi_fast.backends.{name}"))
    except ImportError as error:
        return str(error)


def _require_backend(name: str) -> Backend:
    backend = _load_backend(name)
    if isinstance(backend, str):
        raise RuntimeError(f"the {name} back end is not available: {backend}")
    return backend


def _supports_device(backend: Backend | str, device: torch.device) -> bool:
    return not isinstance(backend, str) and (backend.DEVICE_TYPES is None or device.type in backend.DEVICE_TYPES)


def _list_backend_names(device: torch.device, forced: str | None) -> list[str]:
    """Return the back ends that may serve `device`, in order of preference."""
    if forced is None:
        return [
            name for name in _BY_DEVICE.get(device.type, ("torch",)) if _supports_device(_load_backend(name), device)
        ]
    if not _supports_device(_require_backend(forced), device):
        raise RuntimeError(f"the {forced} back end cannot serve tensors on {device}")
    return [forced]


@functools.cache
def _find_candidates(operation: str, device: torch.device, forced: str | None) -> tuple[Function, Function | None]:
    """Return the default function for `operation`, and the function for large calls if that is a different one."""
    tables = {
        name: cast(Mapping[str, Function], _require_backend(name).OPERATIONS)
        for name in _list_backend_names(device, forced)
    }
    functions = {name: table[operation] for name, table in tables.items() if operation in table}
    if not functions and (forced == "cuda" or operation in _NO_GPU_KERNEL):  # cuda has no kernel sums or paired sums
        return _find_candidates(operation, device, None)
    if not functions:
        raise RuntimeError(f"the {forced} back end has no {operation}")
    for_large_calls = functions.get("triton") if "cuda" in functions and operation in TRITON_IS_FASTER else None
    return next(iter(functions.values())), for_large_calls


def select_implementation(operation: str, call: Call[Any]) -> Function:
    """Return the function that computes `call`."""
    default, for_large_calls = _find_candidates(operation, call[0].device, _forced)
    return for_large_calls if for_large_calls is not None and TRITON_IS_FASTER[operation](call) else default


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end for the whole process inside the block. A call that it cannot serve raises RuntimeError."""
    global _forced
    _require_backend(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def get_backend_name(device: torch.device | str = "cpu") -> str:
    """Return the back end that serves `device`; "cuda+triton" where the size of a call chooses between those."""
    names = _list_backend_names(torch.device(device), _forced)
    return "cuda+triton" if names[:2] == ["cuda", "triton"] else names[0]


def describe() -> dict[str, str]:
    """Return, for each back end, a line that says whether it is available, and on what or why not."""
    return {
        name: f"not available: {backend}"
        if isinstance(backend := _load_backend(name), str)
        else backend.describe_status()
        for name in NAMES
    }

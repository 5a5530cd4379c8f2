"""The Python values that a term or backbone can reach, to tell whether calling it does more than launch kernels."""

import dis
import enum
import functools
import numbers
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

# Code that keeps no state of its own between calls, other than in the objects that are passed to it.
_KNOWN_PACKAGES = {"torch", "torchvision", "timm", "pdavi_fast", "math", "builtins", "abc", "typing", "collections"}
_PLAIN = (numbers.Number, str, bytes, type(None), range, enum.Enum, torch.dtype, torch.device)
_EFFECTS = {"print", "open"}
# Our modules set these anew on every call, for their callers to look at.
_REPORTS = {"domain_discriminator_accuracy", "estimate"}


class PythonState:
    """A snapshot through attributes, containers, classes, closures and globals. Equal snapshots mean no change.

    Attributes:
        tensors: all that were reached. One that is replaced is a change, and so is one on the CPU that is written to.
        opaque: names what may hide state, such as `random`, an iterator or a file. The snapshot ends there.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.tensors: list[Tensor] = []
        self.opaque: list[str] = []
        self._values: list[object] = []
        self._seen: dict[int, object] = {}  # holds each object, so that no other can take its id
        pending = list(roots)
        while pending and not self.opaque:
            value = pending.pop()
            if isinstance(value, _PLAIN):
                self._values.append(repr(value))
            elif id(value) in self._seen:
                self._values.append(id(value) if isinstance(value, Tensor) else type(value))
            else:
                self._seen[id(value)] = value
                parts = list(self._parts(value))
                self._values.append((type(value), len(parts)))
                pending += parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonState) and self._values == other._values

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            yield from (id(value), host_version(value))
        elif isinstance(value, dict):
            for item in value.items():
                yield from item
        elif isinstance(value, list | tuple | set | frozenset):
            yield from value
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, type):
            if not _known(value.__module__):
                yield from value.__bases__
                yield from (x for name, x in vars(value).items() if callable(x) or not name.startswith(("__", "_abc")))
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            if not _known(value.__name__ if isinstance(value, ModuleType) else value.__module__):
                self.opaque.append(value.__name__)
        elif hasattr(value, "__dict__"):
            yield type(value)
            yield from (x for name, x in vars(value).items() if name not in _REPORTS or not _is_ours(value))
        else:
            self.opaque.append(type(value).__name__)

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        yield from (cell.cell_contents for cell in function.__closure__ or () if not _is_empty(cell))
        if _known(function.__globals__.get("__name__")):
            return
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                yield function.__globals__.get(name)
                if name in _EFFECTS:
                    self.opaque.append(name)
            elif instruction.opname == "IMPORT_NAME" and not _known(name):
                self.opaque.append(name)


def host_version(tensor: Tensor) -> int:
    """A graph repeats what is done to a tensor on the GPU, and nothing that is done to one on the CPU."""
    return tensor._version if tensor.is_cpu and not tensor.is_inference() else 0


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_empty(cell: Any) -> bool:
    return cell == type(cell)()


def _known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN_PACKAGES


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("pdavi_fast.")

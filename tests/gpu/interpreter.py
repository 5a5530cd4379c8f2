"""Makes Triton's interpreter quicker, and makes it check what a GPU would get wrong in silence.

It runs programs one after another and follows any pointer. Here a launch fails if a program reads or writes outside its
arguments' storage, or touches an element that another program writes. Its matrix products round to nearest, and here
they truncate as tensor cores do.
"""

import contextlib
import functools
import warnings
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
)

NOBODY, SEVERAL = 0, -1
TERMS = 16  # that a tensor core adds at once

_patch_language_and_call = InterpretedFunction.__call__
_execute = GridExecutor.__call__
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
_cast = InterpreterBuilder.cast_impl
_patch_tensor = interpreter._patch_lang_tensor
_get_numpy_dtype = functools.cache(interpreter._get_np_dtype)
_patched_modules = set()
_storages = {}


class _Storage:
    """Which program, counted from 1, has read and has written each element in this launch."""

    def __init__(self, tensor):
        storage, self.item_size = tensor.untyped_storage(), tensor.element_size()
        self.start, self.stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.readers, self.writers = np.zeros((2, storage.nbytes() // self.item_size), np.int32)


def _get_program_number():
    program, batch_entry, _ = interpreter_builder.grid_idx
    return batch_entry * interpreter_builder.grid_dim[0] + program + 1


def _record(pointers, mask, writing):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return
    lowest, highest = int(addresses.min()), int(addresses.max())
    storage = next((one for one in _storages.values() if one.start <= lowest and highest < one.stop), None)
    assert storage, "an access lies outside the kernel's arguments"
    indices = (addresses.view(np.int64) - storage.start) // storage.item_size
    program, readers, writers = _get_program_number(), storage.readers[indices], storage.writers[indices]
    assert ((writers == NOBODY) | (writers == program)).all(), "another program has written here"
    alone = (readers == NOBODY) | (readers == program)
    if writing:
        assert alone.all(), "another program has read here"
        storage.writers[indices] = program
    else:
        storage.readers[indices] = np.where(alone, program, SEVERAL)


def _checked_load(builder, pointers, mask, *rest):
    _record(pointers, mask, writing=False)
    return _load(builder, pointers, mask, *rest)


def _checked_store(builder, pointers, value, mask, *rest):
    _record(pointers, mask, writing=True)
    return _store(builder, pointers, value, mask, *rest)


def _checked_launch(executor, *arguments, **constants):
    tensors = [leaf for leaf in tree_leaves((arguments, constants)) if isinstance(leaf, torch.Tensor)]
    with mock.patch.dict(_storages, {tensor.untyped_storage().data_ptr(): _Storage(tensor) for tensor in tensors}):
        return _execute(executor, *arguments, **constants)


def _widen_bfloat16(builder, source, target):
    """The interpreter's own conversion takes dozens of passes."""
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _cast(builder, source, target)


def _sum_of_terms(a, b, total):
    return a @ b + total


def _sum_of_aligned_terms(a, b, total):
    terms = np.concatenate([a[:, None, :] * b.T[None], total[..., None]], axis=2)
    unit = np.ldexp(1.0, np.frexp(np.abs(terms).max(2, keepdims=True))[1] - 26)
    return (np.trunc(terms / unit) * unit).sum(2)


def _truncating_dot(add):
    def dot(builder, a, b, total, *_):
        a, b, total = (operand.data.astype(np.float64) for operand in (a, b, total))
        for start in range(0, len(b), TERMS):
            total = add(a[:, start : start + TERMS], b[start : start + TERMS], total)
            total = (total.view(np.int64) & -(1 << 29)).view(np.float64)  # to float32, towards 0
        return TensorHandle(total.astype(np.float32), tl.float32)

    return dot


def use_aligning_tensor_cores():
    """A harsher and much slower model: each term is first cut to two bits below the largest one's last."""
    return mock.patch.object(InterpreterBuilder, "create_dot", _truncating_dot(_sum_of_aligned_terms))


def _call(function, *arguments, **constants):
    """The interpreter patches all of triton.language again for each device function called; once a module will do."""
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*arguments, **constants)
    _patched_modules.add(function.fn.__module__)
    return _patch_language_and_call(function, *arguments, **constants)


def _get_cached_dtype(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _get_numpy_dtype(dtype.scalar)


def _patch_tensor_for_ranges(tensor, scope):
    """Triton 3.6 turns a loop bound into an integer in a way that numpy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def strict_interpreter():
    with (
        mock.patch.object(InterpretedFunction, "__call__", _call),
        mock.patch.object(GridExecutor, "__call__", _checked_launch),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=_checked_load, create_masked_store=_checked_store),
        mock.patch.multiple(InterpreterBuilder, cast_impl=_widen_bfloat16, create_dot=_truncating_dot(_sum_of_terms)),
        mock.patch.multiple(interpreter, _patch_lang_tensor=_patch_tensor_for_ranges, _get_np_dtype=_get_cached_dtype),
        # It takes half of the time, and ends in an assertion that is switched off.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
        mock.patch.dict("pdavi_fast.backends.triton.pairwise.direct_traversal.UNMASKED_TILE", DEPTH=32),  # fewer steps
        mock.patch.dict("pdavi_fast.backends.triton.pairwise.direct_traversal.MASKED_TILE", DEPTH=32, LIST_COLUMNS=32),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # numpy's, about rows of NaN
    ):
        yield

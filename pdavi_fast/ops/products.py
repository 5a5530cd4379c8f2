"""Large matrix products outside autograd."""

import contextlib
import mmap
import weakref

import torch
from torch import Tensor

from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.protocol import RowProducts

_SYMMETRIC_BLOCK_ROWS = 512
_MMAP_THRESHOLD_BYTES = 2**25  # from this size, malloc maps new pages for every allocation
_cached_mappings: dict[int, mmap.mmap] = {}  # at most one, keyed by its size in bytes


def compute_row_products(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return a bᵀ, written to the contiguous tensor `out` if given."""
    if not a.is_cpu:
        return torch.mm(a, b.T, out=out)
    call = RowProducts(a, b, a.new_empty(len(a), len(b)) if out is None else out)
    return select_implementation("row_products", call)(call)


def compute_symmetric_row_products(a: Tensor, b: Tensor) -> Tensor:
    """Return a bᵀ, which must be symmetric. On a CPU only the blocks of the lower triangle are computed."""
    if not a.is_cpu or len(a) <= _SYMMETRIC_BLOCK_ROWS:
        return compute_row_products(a, b)
    a, b, result = a.contiguous(), b.contiguous(), a.new_empty(len(a), len(a))
    for start in range(0, len(a), _SYMMETRIC_BLOCK_ROWS):
        stop = start + _SYMMETRIC_BLOCK_ROWS
        block = compute_row_products(a[start:stop], b[:stop])
        result[start:stop, :stop] = block
        result[:start, start:stop] = block[:, :start].T
    return result


def allocate_on_huge_pages(template: Tensor) -> Tensor:
    """Return an uninitialised contiguous tensor with the shape, dtype and device of `template`.

    Page faults can cost more than the matrix product that fills a large tensor, so it is allocated on huge pages, and
    the mapping of the most recently freed one is reused.
    """
    if not (template.is_cpu and template.nbytes >= _MMAP_THRESHOLD_BYTES and hasattr(mmap, "MADV_HUGEPAGE")):
        return template.new_empty(template.shape)
    mapping = _cached_mappings.pop(template.nbytes, None) or mmap.mmap(-1, template.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the Linux kernel may lack huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(mapping)  # lives as long as the tensor's storage
    weakref.finalize(view, _cache_mapping, mapping).atexit = False
    return torch.frombuffer(view, dtype=template.dtype).view(template.shape)


def _cache_mapping(mapping: mmap.mmap) -> None:
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_FREE)  # Linux may reclaim the pages under memory pressure
    _cached_mappings.clear()
    _cached_mappings[len(mapping)] = mapping

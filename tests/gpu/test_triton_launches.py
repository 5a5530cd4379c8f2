"""What Triton's pairwise kernels launch and allocate at full size, on tensors that have no memory."""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pdavi_fast.backends import protocol, selection
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from pdavi_fast.timing.peers import ALPHAS
from tests.support import short

triton = pytest.importorskip("triton")

MULTIPROCESSOR_COUNT = 132  # of an H100


@pytest.fixture
def launches():
    """A list that receives each launch's kernel name and number of programs. None is run."""
    records = []

    def record(kernel, grid):
        return lambda *_, **__: records.append((kernel.__name__, grid[0] * grid[1]))

    with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", record):
        yield records


def make_rows(*shape, dtype=torch.float32):
    return None if None in shape else torch.empty(shape, dtype=dtype, device="meta")


def make_spec(kernel, scales):
    scales = scales if KERNEL_FORMULAS[kernel].has_bandwidth else [1.0]
    return KernelSpec([kernel] * len(scales), scales, [KERNEL_FORMULAS[kernel].has_bandwidth] * len(scales))


def run_call(name, call):
    return selection._require_backend("triton").OPERATIONS[name](call)


def run_matrix(n, m, width, kernel="gaussian", batch=()):
    x, y, spec = make_rows(*batch, n, width), make_rows(*batch, m, width), make_spec(kernel, [1.0])
    matrix, sigmas = run_call("kernel_matrix", protocol.KernelMatrix(x, y, *spec))
    saved = matrix if kernel == "gaussian" else None
    run_call("kernel_matrix_backward", protocol.KernelMatrixBackward(matrix, saved, x, y, spec.kinds, sigmas))


def run_mmd(n, m, width, kernel="gaussian", batch=()):
    x, y, spec = make_rows(*batch, n, width), make_rows(*batch, m, width), make_spec(kernel, ALPHAS)
    options = {"widths": [width], "counts": [len(spec.kinds)], "unbiased": False, "offset": 0.0, "with_gradient": True}
    run_call("mmd", protocol.Mmd(x, y, None, None, *spec, **options))


def run_paired_sums(n, _, width):
    x, y, spec = make_rows(n, width), make_rows(n, width), make_spec("gaussian", [1.0, 1.0])
    options = {"counts": [1, 1], "biased": True}
    _, row_sums, shifts, sigmas = run_call("paired_kernel_sums", protocol.PairedKernelSums(x, y, *spec, **options))
    call = protocol.PairedKernelSumsBackward(
        row_sums[:, :2], row_sums, shifts, x, y, spec.kinds, sigmas, **options, needs_gradient=[True, True]
    )
    run_call("paired_kernel_sums_backward", call)


def format_id(value):
    return getattr(value, "__name__", short(value))


@pytest.mark.parametrize(
    ("operation", "arguments", "expected"),
    [
        (run_matrix, (72, None, 256), 3 + 3),
        (run_matrix, (8191, None, 250), 6 + 8),
        (run_matrix, (8191, None, 250, "laplace"), 6 + 8),
        (run_matrix, (8191, None, 250, "polynomial"), 4 + 6),
        (run_matrix, (16_384, None, 256), 6 + 3 + 3 * 5),
        (run_matrix, (500_000, 31, 256), 6 + 8),
        (run_mmd, (36, 36, 256), 5),
        (run_mmd, (4001, 4001, 250), 9),
        (run_mmd, (8192, 8192, 256), 4 + 3 * 5),
        (run_mmd, (8192, 8192, 16), 8),
        (run_mmd, (100_000, 100_000, 256), 4 + 325 * 5),
        (run_paired_sums, (4096, None, 256), 9 + 6 + 2 * 6),
    ],
    ids=format_id,
)
def test_launch_count_forward_and_backward(launches, operation, arguments, expected):
    operation(*arguments)
    assert len(launches) == expected


@pytest.mark.parametrize(("operation", "expected"), [(run_matrix, 14), (run_mmd, 9)], ids=format_id)
@pytest.mark.parametrize("batch_size", [8, 64, 4096])
def test_launch_count_does_not_depend_on_the_batch_size(launches, operation, expected, batch_size):
    operation(256, 256, 256, batch=(batch_size,))
    assert len(launches) == expected


@pytest.mark.parametrize("operation", [run_matrix, run_mmd], ids=format_id)
@pytest.mark.parametrize("shape", [(100_000, 31, 256), (31, 100_000, 256), (100_000, 1, 16)], ids=short)
def test_very_many_rows_against_very_few_fill_the_gpu(launches, operation, shape):
    operation(*shape)
    small_launches = {name for name, program_count in launches if program_count < MULTIPROCESSOR_COUNT}
    assert small_launches <= {"_finalize_moments_kernel", "_finalize_mmd_kernel"}


def test_gradient_of_very_few_rows_is_split_into_pieces():
    pairwise = selection._require_backend("triton").pairwise
    inputs = pairwise.inputs.ConcatenatedInputs(make_rows(100_000, 256), make_rows(31, 256))
    ((_, few_rows),) = pairwise.blocks.split_rectangle(inputs.x_range, inputs.y_range, pairwise.blocks.BLOCK_SIZE)
    piece_size = pairwise.accumulators.choose_piece_size(inputs, few_rows, programs_per_piece=2)
    assert 100_000 // piece_size >= MULTIPROCESSOR_COUNT // 2


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.storages.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def measure_peak_beyond_inputs(operation, n, width, *arguments):
    with PeakBytes() as memory:
        operation(n, n, width, *arguments)
    return memory.peak - 2 * n * width * 4


@pytest.mark.parametrize(
    ("operation", "arguments", "limit"),
    [(run_mmd, (), 1e9), (run_mmd, ("energy",), 1e9), (run_paired_sums, (), 1.5e9)],
    ids=format_id,
)
def test_allocations_for_100_000_rows_of_width_256(launches, operation, arguments, limit):
    peak = measure_peak_beyond_inputs(operation, 100_000, 256, *arguments)
    assert 2 * 100_000 * 256 * 4 < peak < limit


@pytest.mark.parametrize(("operation", "width"), [(run_mmd, 16), (run_mmd, 256), (run_paired_sums, 256)], ids=format_id)
def test_allocations_are_linear_in_the_rows(launches, operation, width):
    small, large = (measure_peak_beyond_inputs(operation, n, width) for n in (30_000, 90_000))
    assert large < 3 * small


def run_kernel_forms(n, m, band):
    signs, center = make_rows(n + m, 1001, dtype=torch.bfloat16), (n - m) / (n + m)
    options = {"widths": [256], "counts": [5], "biased": False, "band": band, "cross": False}
    x, y, spec = make_rows(n, 256), make_rows(m, 256), make_spec("gaussian", ALPHAS)
    run_call("kernel_forms", protocol.KernelForms(x, y, signs, center, *spec, **options))


@pytest.mark.parametrize("n", [100_000, 99_000])
def test_1000_permutations_of_200_000_rows_allocate_under_2_gigabytes(launches, n):
    with PeakBytes() as memory:
        run_kernel_forms(n, 200_000 - n, band=(0, 200_000))
    assert memory.peak - 200_000 * 256 * 4 < 2e9


def test_band_launches_only_its_own_tiles(launches):
    run_kernel_forms(8192, 8192, band=(1024, 2048))
    first_passes = [program_count for name, program_count in launches if name == "compute_tiles_kernel"][::2]
    assert sum(first_passes) == 1024 * (16_384 - 1024) // (128 * 64)


def test_padding_of_many_small_sets_takes_bounded_memory(launches):
    with PeakBytes() as memory:
        run_mmd(8, 8, 768, batch=(5000,))
    assert memory.peak < 1.5e9  # the inputs take 0.25 GB, as do the gradient and its chunks

"""Forward + backward of each operation beside its peers, on pytest-benchmark. `make bench` runs it."""

import functools

import pytest
import torch

from bench.limits import probes
from bench.memory import peak_megabytes
from bench.workloads import contender, contenders
from pdavi_fast.timing.workloads import WORKLOADS, training_step

pytestmark = pytest.mark.benchmark(min_rounds=3, max_time=0.7, warmup=False)

# Shapes beside the headline ones that are multiples of no vector or tile.
NEIGHBOURS = {
    "gaussian_kernel": [(70, 250), (1001, 250), (4003, 263)],
    "mmd": [(35, 250), (501, 250), (2003, 263)],
    "js_divergence": [(70, 29, 250), (4003, 67, 250), (4003, 341, 263)],
    "cross_entropy_entropy": [(70, 29), (8101, 341), (2003, 21_003)],
}
GROWTH_ROWS = [16, 64, 256, 1024, 4096]
DALIB_MOST_ROWS = 512  # at 2,048 a side it needs 17 GB for each kernel


def run(benchmark, kind, operation, shape, name):
    inputs = WORKLOADS[operation].inputs(shape)
    step = training_step(contender(operation, name, inputs), inputs)
    benchmark.group = f"{operation} {shape}"
    benchmark.extra_info.update(kind=kind, operation=operation, shape=shape, contender=name)
    assert all(gradient.isfinite().all() for gradient in benchmark(step))


@pytest.mark.parametrize("name", ["blas", "onednn", "copy", "scale"])
def test_machine(benchmark, name):
    probe, amount = probes()[name]
    benchmark.group = "machine"
    benchmark.extra_info.update(kind="machine", contender=name, amount=amount)
    assert benchmark(probe).numel() > 0


@pytest.mark.parametrize(
    ("operation", "size", "name"),
    [(key, size, name) for key, workload in WORKLOADS.items() for size in workload.shapes for name in contenders(key)],
)
def test_headline(benchmark, operation, size, name):
    shape = WORKLOADS[operation].shapes[size]
    if name == "liger_kernel" or (name == "dalib" and shape[0] > DALIB_MOST_ROWS):
        pytest.skip(f"{name} cannot run this on a CPU")
    run(benchmark, "headline", operation, shape, name)
    if size == "large" and name in ("function", "eager", "compiled"):
        benchmark.extra_info["megabytes"] = peak_megabytes(operation, name)


@pytest.mark.parametrize("name", ["function", "eager", "compiled"])
@pytest.mark.parametrize(("operation", "shape"), [(key, shape) for key in NEIGHBOURS for shape in NEIGHBOURS[key]])
def test_neighbours(benchmark, operation, shape, name):
    run(benchmark, "neighbour", operation, shape, name)


@pytest.mark.parametrize("operation", WORKLOADS)
def test_one_thread(benchmark, operation, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    run(benchmark, "one thread", operation, WORKLOADS[operation].shapes["large"], "function")


@pytest.mark.parametrize("name", ["function", "eager"])
@pytest.mark.parametrize("rows", GROWTH_ROWS)
@pytest.mark.parametrize("operation", WORKLOADS)
def test_growth(benchmark, operation, rows, name):
    run(benchmark, "growth", operation, (rows, *WORKLOADS[operation].shapes["middle"][1:]), name)

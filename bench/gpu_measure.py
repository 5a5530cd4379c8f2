"""One contender's forward + backward on one case: its result, its time by the clock, and its kernels.

These run in the processes of gpu_workers.py. Without a GPU they only rehearse.
"""

import contextlib
import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from bench.gpu_cases import Case, Work
from bench.gpu_contenders import FLOAT64, Contender
from bench.workloads import EVERY_WORKLOAD
from pdavi_fast.timing.workloads import Operation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLE_SIZE = 1 << 14  # elements of each result that are compared with float64
BURSTS, BURST_SECONDS = 7, 0.01
PROFILED_SECONDS, MOST_PROFILED_CALLS = 0.02, 5
REPORTED_KERNEL_COUNT, KERNEL_NAME_LENGTH = 12, 60

Step = Callable[[], list[Tensor]]


def synchronize() -> None:
    """Also raises if a kernel has failed, after which the process is of no more use."""
    torch.get_device_module(DEVICE).synchronize()


@functools.cache
def _operation(workload: str, contender: Contender) -> Operation:
    return contender.build(EVERY_WORKLOAD[workload])


def _training_step(case: Case, contender: Contender) -> Step:
    """A call that gives the output and the gradients without waiting for them.

    The upstream gradient is 1 for a loss, as in `loss.backward()`, and otherwise random and exact in every dtype.
    """
    operation, inputs = _operation(case.workload, contender), case.inputs(DEVICE)
    if contender == FLOAT64:
        inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    output = operation(*inputs)
    torch.manual_seed(2)
    upstream = torch.randn(output.shape, dtype=torch.bfloat16, device=DEVICE) if output.dim() else torch.ones(())
    upstream = upstream.to(output)

    def step() -> list[Tensor]:
        output = operation(*inputs)
        return [output, *torch.autograd.grad(output, leaves, upstream)] if leaves else [output]

    return step


def _measurement(function: Callable[[Step], dict]) -> Callable[[Case, Contender], dict]:
    """Gives `function` its step, and the GPU's memory back to the other processes afterwards."""

    @functools.wraps(function)
    def measure(case: Case, contender: Contender) -> dict:
        try:
            with contender.settings():
                return function(_training_step(case, contender))
        finally:
            torch.cuda.empty_cache()

    return measure


def _seconds(step: Callable[[], object], calls: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def _median_seconds(step: Callable[[], object]) -> float:
    """A call's time in a burst of calls that are queued without waiting. A call that outlasts them all runs twice."""
    step()
    once = _seconds(step)
    if once > BURSTS * BURST_SECONDS:
        return once
    return statistics.median(_seconds(step, math.ceil(BURST_SECONDS / once)) for _ in range(BURSTS))


def _sampled(tensor: Tensor) -> list[float]:
    torch.manual_seed(3)
    places = torch.randint(tensor.numel(), (min(SAMPLE_SIZE, tensor.numel()),), device=DEVICE)
    return tensor.detach().take(places).double().tolist()


@_measurement
def warm(step: Step) -> dict:
    _seconds(step, calls=2)
    return {}


@_measurement
def sample(step: Step) -> dict:
    return {"sample": [_sampled(tensor) for tensor in step()]}


@_measurement
def clock(step: Step) -> dict:
    step()  # CUDA graphs record again for new inputs
    return {"wall": _median_seconds(step)}


@contextlib.contextmanager
def _profiled() -> Iterator[list]:
    """The kernels, copies and fills that run in the block; in a rehearsal, torch's operations."""
    launches: list = []
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, DEVICE.upper())]) as profiler:
        yield launches
        synchronize()
    events = [event for event in profiler.events() if event.device_type.name == DEVICE.upper()]
    launches += [event for event in events if not event.is_user_annotation and event.cpu_parent is None]


def start_profiler() -> None:
    """Takes seconds the first time, and leaves every later launch of this process slower."""
    with _profiled():
        torch.ones(1, device=DEVICE)


@_measurement
def profile(step: Step) -> dict:
    figures: dict = {"sample": [_sampled(tensor) for tensor in step()]}
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before, once = torch.cuda.memory_allocated(), _seconds(step)
    figures["memory"] = torch.cuda.max_memory_allocated() - before
    calls = min(math.ceil(PROFILED_SECONDS / once), MOST_PROFILED_CALLS)
    with _profiled() as launches:
        _seconds(step, calls)
    if not launches:
        return figures | {"launches": 0}
    microseconds = sum(event.time_range.elapsed_us() for event in launches)
    by_name: Counter[str] = Counter()
    for event in launches:
        by_name[event.name[:KERNEL_NAME_LENGTH]] += event.time_range.elapsed_us() / 1e6 / calls
    slowest = dict(by_name.most_common(REPORTED_KERNEL_COUNT))
    return figures | {"kernel": microseconds / 1e6 / calls, "launches": len(launches) / calls, "by_kernel": slowest}


def hardware_rates() -> Work:
    """What this GPU does in a second. The logarithms are its rating: 16 a cycle on each multiprocessor."""
    side, logarithms = 64, math.nan
    if DEVICE == "cuda":
        import triton

        properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        side, logarithms = 8192, 16e3 * properties["multiprocessor_count"] * properties["sm_clock_rate"]
    source, target = torch.randn(2, 4 * side, side, device=DEVICE)
    matrix = source[:side].bfloat16()
    return Work(
        bytes=2 * source.nbytes / _median_seconds(lambda: target.copy_(source)),
        flops=2 * side**3 / _median_seconds(lambda: matrix @ matrix.T),
        logarithms=logarithms,
    )

"""Times the kernels against plain torch on this machine, forward and backward."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

from pdavi_fast.timing.workloads import WORKLOADS, training_step


def median_seconds(step: Callable[[], object], budget: float = 0.2) -> float:
    """The median time of `step` over at least three calls and `budget` seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare_with_torch() -> Iterator[tuple[str, str, float, float]]:
    """For each operation at a middling size: its name, its shape, our seconds and eager torch's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for workload in WORKLOADS.values():
        shape = workload.shapes["middle"]
        inputs = workload.inputs(shape, device=device)
        ours, plain = (median_seconds(training_step(call, inputs)) for call in (workload.function, workload.peer))
        yield workload.title, " x ".join(map(str, shape)), ours, plain

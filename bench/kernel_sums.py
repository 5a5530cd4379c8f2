"""Times the kernel sums on one CPU thread beside their peers, measures their memory, and fills docs/kernel-sums.md.

KeOps and torchdrift take part where they can be imported. They are no dependencies of the project:

    pip install --no-deps --target build/peers pykeops keopscore torchdrift
    PYTHONPATH=build/peers python -m bench.kernel_sums
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from bench import memory, sum_workloads
from bench.pages import fill_page, table
from bench.sum_workloads import SUM_WORKLOADS, keops_product
from pdavi_fast.timing.workloads import Operation

PAGE = Path(__file__).parent.parent / "docs" / "kernel-sums.md"
# Workload, shape, and whether the other libraries run: they take up to minutes a call.
TIMED = [
    ("class_mmd", (36, 256, 31), True),
    ("class_mmd", (300, 2048, 12), False),
    ("class_mmd", (2048, 256, 65), True),
    ("mmd_test", (100, 16), True),
    ("mmd_test", (2000, 384), True),
]
MEASURED = {"class_mmd": (256, 65), "mmd_test": (256,)}
POOLED_ROWS = (4000, 40_000)
ROUNDS, BURST_SECONDS, SLOW_SECONDS = 9, 0.05, 2


def libraries(name: str) -> dict[str, Operation]:
    found = {}
    if importlib.util.find_spec("pykeops"):
        found["KeOps"] = functools.partial(getattr(sum_workloads, name), product=keops_product)
    if importlib.util.find_spec("torchdrift") and name == "mmd_test":
        found["torchdrift"] = sum_workloads.torchdrift_test()
    return found


def step(operation: Operation, inputs: list[torch.Tensor]) -> None:
    output = operation(*inputs)
    if output.requires_grad:
        torch.autograd.grad(output, inputs[:2], output.detach())


def burst(call: Callable[[], object]) -> float:
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < BURST_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def timings(name: str, shape: tuple[int, ...], with_libraries: bool) -> list[str]:
    workload = SUM_WORKLOADS[name]
    inputs = workload.inputs(shape)
    compiled = torch.compile(workload.peer, dynamic=False, fullgraph=True)
    contenders = {"ours": workload.function, "eager": workload.peer, "compiled": compiled}
    contenders |= libraries(name) if with_libraries else {}
    steps = {who: functools.partial(step, operation, inputs) for who, operation in contenders.items()}
    steps["compiled"]()
    if "KeOps" in contenders:  # it compiles a formula for each width, whatever the rows
        step(contenders["KeOps"], [tensor[:4] for tensor in inputs])
    seconds: dict[str, list[float]] = {who: [] for who in steps}
    for _ in range(ROUNDS):
        for who, call in steps.items():
            if not seconds[who] or seconds[who][0] < SLOW_SECONDS:
                seconds[who].append(burst(call))
    medians = {who: statistics.median(times) for who, times in seconds.items()}
    columns = ("ours", "eager", "compiled", "KeOps", "torchdrift")
    cells = [f"{float(f'{1e3 * medians[who]:.3g}'):,g}" if who in medians else "" for who in columns]
    lead = min(medians["eager"], medians["compiled"]) / medians["ours"]
    print(name, shape, cells, f"{lead:.2f}", flush=True)
    return [f"`{name}`", " × ".join(f"{size:,}" for size in shape), *cells, f"{lead:.1f}×"]


def megabytes(name: str) -> list[str]:
    shapes = [(rows // 2, *MEASURED[name]) for rows in POOLED_ROWS]
    return [f"`{name}`", *(f"{memory.peak_megabytes(name, 'function', shape):.0f}" for shape in shapes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["timings", "memory"], help="fill one of the two tables")
    only = parser.parse_args().only
    torch.set_num_threads(1)
    if only != "memory":
        method = (
            f"Milliseconds of CPU time on one {torch.backends.cpu.get_cpu_capability()} thread, in float32 under torch "
            f"{torch.__version__.partition('+')[0]}: the median of {ROUNDS} interleaved rounds,\nor one call where "
            f"that takes over {SLOW_SECONDS} s. `class_mmd` is forward + backward on rows a side × width × classes, "
            f"and `mmd_test`\nhas {sum_workloads.PERMUTATIONS:,} permutations. The lead is over the faster torch."
        )
        header = ["Operation", "Shape", "Ours", "Eager", "Compiled", "KeOps", "torchdrift", "Lead"]
        fill_page(PAGE, {"timings": f"{method}\n\n{table(header, [timings(*case) for case in TIMED])}"})
    if only != "timings":
        method = "Megabytes by which one call raises the resident set, at width 256 with 65 classes or 1,000 splits."
        header = ["Operation", *(f"{rows:,} rows in all" for rows in POOLED_ROWS)]
        fill_page(PAGE, {"memory": f"{method}\n\n{table(header, map(megabytes, MEASURED))}"})


if __name__ == "__main__":
    main()

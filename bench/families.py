"""Times every kernel family, batches, groups, HSIC and CKA on the CPU beside torch, and fills docs/benchmarks.md.

The kernels use the instruction set that torch does. To hold both to AVX2, set ATEN_CPU_CAPABILITY=avx2,
ONEDNN_MAX_CPU_ISA=AVX2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from bench import limits, memory
from bench.family_workloads import FAMILY_WORKLOADS
from bench.pages import fill_page, table
from bench.workloads import EVERY_WORKLOAD, contender
from pdavi_fast.backends import cpu
from pdavi_fast.kernel_spec import KERNEL_FORMULAS
from pdavi_fast.timing import median_seconds
from pdavi_fast.timing.workloads import training_step

ROOT = Path(__file__).parents[1]
ROUND_COUNT, ROUND_SECONDS = 3, 0.15
FAMILY_SHAPES = {"matrix": [(1000, 256), (4096, 256), (4096, 64)], "mmd": [(1000, 256), (2048, 256), (2048, 64)]}
FAMILY_CASES = [
    (f"{kernel}_{operation}", shape)
    for operation, shapes in FAMILY_SHAPES.items()
    for shape in shapes
    for kernel in KERNEL_FORMULAS
]
OTHER_CASES = [
    *(
        (name, shape)
        for name in ("gaussian_mmd", "energy_mmd", "gaussian_matrix")
        for shape in ((512, 32, 128), (64, 256, 128))
    ),
    *((name, (4096, width)) for name in ("groups", "hsic", "cka") for width in (256, 64)),
    ("gaussian_kernel", (1024, 256)),
    ("gaussian_kernel", (4096, 256)),
    ("mmd", (512, 256)),
    ("mmd", (2048, 256)),
    ("class_mmd", (512, 256, 31)),
    ("class_mmd", (2048, 256, 65)),
]
MEMORY_CASES = [(name, (row_count, 256)) for name in ("hsic", "cka", "energy_mmd") for row_count in (10_000, 40_000)]


def count_flops(name: str, shape: tuple[int, ...]) -> float:
    if name in FAMILY_WORKLOADS:
        return FAMILY_WORKLOADS[name].count_flops(shape)
    if name == "class_mmd":  # half a product of distances and of columns each way, and a whole one for the gradient
        return 2 * (2 * shape[0]) ** 2 * (2 * shape[1] + shape[2])
    return limits.limit_seconds(name, shape, flop_rate=1, bandwidth=float("inf"))


def time_in_turns(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    rounds = [{name: median_seconds(step, ROUND_SECONDS) for name, step in steps.items()} for _ in range(ROUND_COUNT)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def measure_case(name: str, shape: tuple[int, ...], probe: tuple[Callable[[], object], float]) -> dict:
    inputs = EVERY_WORKLOAD[name].inputs(shape)
    steps = {who: training_step(contender(name, who, inputs), inputs) for who in ("function", "eager", "compiled")}
    seconds = time_in_turns(steps | {"probe": probe[0]})  # in the same turns, since a shared machine's speed drifts
    flop_rate = probe[1] / seconds.pop("probe")
    record = {"operation": name, "shape": shape, **seconds, "flop_rate": flop_rate}
    record["limit"] = count_flops(name, shape) / flop_rate
    print(*format_row(record), sep=" | ", flush=True)
    return record


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape)


def format_speedup(record: dict) -> str:
    return f"{min(record['eager'], record['compiled']) / record['function']:.1f}×"


def format_row(record: dict) -> list[str]:
    times = [f"{float(f'{1e3 * record[who]:.3g}'):,g}" for who in ("function", "eager", "compiled")]
    title, share = EVERY_WORKLOAD[record["operation"]].title, f"{record['limit'] / record['function']:.0%}"
    return [title, format_shape(record["shape"]), *times, format_speedup(record), share]


def format_family_table(records: dict[tuple, dict]) -> str:
    def format_cell(record: dict) -> str:
        return f"{format_row(record)[2]} ({format_speedup(record)}, {format_row(record)[-1]})"

    rows = [
        [f"`{title}`", format_shape(shape), *(format_cell(records[f"{k}_{operation}", shape]) for k in KERNEL_FORMULAS)]
        for operation, title in (("matrix", "kernel_matrix"), ("mmd", "mmd"))
        for shape in FAMILY_SHAPES[operation]
    ]
    return table(["Operation", "Shape", *KERNEL_FORMULAS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", metavar="REGEX", help="only print the workloads that match")
    pattern = parser.parse_args().cases
    instruction_set = torch.backends.cpu.get_cpu_capability().lower()
    instruction_set = instruction_set if instruction_set in cpu.list_instruction_sets() else "baseline"
    probe = limits.build_multiply_add_probe(instruction_set)
    with cpu.use_instruction_set(instruction_set):
        cases = [case for case in FAMILY_CASES + OTHER_CASES if re.search(pattern or "", case[0])]
        records = {case: measure_case(*case, probe) for case in cases}
    if pattern is not None:
        return
    megabytes = {case: memory.peak_megabytes(case[0], "function", case[1]) for case in MEMORY_CASES}
    environment = {"instruction_set": instruction_set, "threads": torch.get_num_threads(), "torch": torch.__version__}
    lines = [*records.values(), *({"operation": n, "shape": s, "megabytes": mb} for (n, s), mb in megabytes.items())]
    results = ROOT / "bench/results" / f"families-{instruction_set}.jsonl"
    results.write_text("".join(json.dumps(environment | line) + "\n" for line in lines))
    columns = ["Operation", "Shape", "Ours, ms", "Eager, ms", "Compiled, ms", "Speed-up", "Share of the limit"]
    memory_rows = [
        [EVERY_WORKLOAD[name].title, format_shape(shape), f"{mb:.0f}"] for (name, shape), mb in megabytes.items()
    ]
    rates = [record["flop_rate"] / 1e9 for record in records.values()]
    machine = (
        f"{instruction_set.upper()}, {torch.get_num_threads()} threads, torch {torch.__version__.partition('+')[0]}. "
        f"Multiply-adds in registers ran at {min(rates):.0f} to {max(rates):.0f} GFLOP/s, measured beside each case."
    )
    sections = {
        "families: machine": machine,
        "families: kernels": format_family_table(records),
        "families: others": table(columns, [format_row(records[case]) for case in OTHER_CASES]),
        "families: memory": table(["Operation", "Shape", "MB"], memory_rows),
    }
    fill_page(ROOT / "docs/benchmarks.md", sections)


if __name__ == "__main__":
    main()

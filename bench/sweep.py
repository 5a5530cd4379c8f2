"""Looks for cliffs: seeded random shapes and settings, each timed beside eager torch.

The kernels use the instruction set that torch does, so `make sweep` narrows both for its AVX2 half.
"""

import argparse
import json
import math
import random
from pathlib import Path

import torch

from bench.workloads import SWEPT
from pdavi_fast.backends import cpu
from pdavi_fast.timing import median_seconds
from pdavi_fast.timing.workloads import training_step

SLOWEST = 0.95  # of eager's speed
LARGEST = {"rows": 16_000, "rows a side": 8_000, "width": 4_096, "classes": 22_000}
# Keep eager torch within a second or so, and within memory.
MOST_ELEMENTS = 3e7
# Without AVX-512 its bfloat16 products are a hundred times slower.
MOST_MULTIPLICATIONS = 1e10 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 5e8


def random_shape(dimensions: str, rng: random.Random) -> tuple[int, ...]:
    names = dimensions.split(" × ")
    while True:
        shape = tuple(round(2 * (LARGEST[name] / 2) ** rng.random()) for name in names)
        pairs = 0 if "classes" in names else (shape[0] * (2 if "rows a side" in names else 1)) ** 2
        if max(math.prod(shape), pairs) <= MOST_ELEMENTS and pairs * shape[-1] <= MOST_MULTIPLICATIONS:
            return shape


def measure(operation: str, rng: random.Random) -> dict[str, object]:
    workload = SWEPT[operation]
    shape = random_shape(workload.dimensions, rng)
    dtype, interface = rng.choice(["float32", "bfloat16", "float64"]), rng.choice(["function", "module"])
    threads, gradient = rng.choice([1, 2]), rng.random() < 0.6 and operation != "pseudo_label"
    spread = rng.choice([1, 1, 30])  # at 30 most of a softmax is subnormal or zero
    torch.set_num_threads(threads)
    inputs = workload.inputs(shape, getattr(torch, dtype), requires_grad=gradient, spread=spread)
    if operation == "entropy":
        inputs[0].data = inputs[0].data.softmax(1)
    call = workload.function if interface == "function" else workload.module(*inputs)
    steps = [training_step(each, inputs) for each in (call, workload.peer)]
    rounds = [[median_seconds(step, 0.01) for step in steps] for _ in range(3)]  # in turns, against drift
    ours, eager = map(min, zip(*rounds, strict=True))
    settings = {"dtype": dtype, "interface": interface, "threads": threads, "gradient": gradient, "spread": spread}
    return {"operation": operation, "shape": shape, **settings, "seconds": ours, "ratio": eager / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=list(SWEPT))
    parser.add_argument("--cases", type=int, default=30, help="per operation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    instruction_set = torch.backends.cpu.get_cpu_capability().lower()
    instruction_set = instruction_set if instruction_set in cpu.list_instruction_sets() else "baseline"
    rng = random.Random(f"{arguments.seed} {instruction_set}")
    with cpu.use_instruction_set(instruction_set):
        cases = [measure(operation, rng) for operation in arguments.operations for _ in range(arguments.cases)]
    cases.sort(key=lambda case: case["ratio"])
    arguments.out.mkdir(exist_ok=True)
    (arguments.out / f"sweep-{instruction_set}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    print(f"{sum(case['ratio'] < SLOWEST for case in cases)} of {len(cases)} cases are under {SLOWEST}x")
    for case in cases[:20]:
        print(f"{case.pop('ratio'):6.2f}x {case.pop('seconds') * 1e3:9.3f} ms ", *case.values())


if __name__ == "__main__":
    main()
